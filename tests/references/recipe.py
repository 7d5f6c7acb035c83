"""Checkpoints that need more than a config: their own weights, processor or file layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from causal import causal_class
from common import Json, Randomize, load, make_tokenizer, save_random, write_json
from processors import Processor
from text import LONG_PROMPT, cases_without_images, text_cases
from vision import Viewer


def around_defaults(model: torch.nn.Module) -> None:
    """Weights that start at zero or one keep that centre; clamps get bounds that bite."""
    centres = {name: float(p.float().mean()) for name, p in model.state_dict().items() if p.numel()}
    for name, p in model.state_dict().items():
        noise = torch.randn(p.shape)
        if not p.is_floating_point():
            continue
        if name.endswith(("_min", "_max")):
            p.fill_(1.5 if name.endswith("_max") else -1.5)
        elif "A_log" in name:
            p.copy_(-3 * torch.rand(p.shape))
        elif "sinks" in name:
            p.copy_(2 + noise)
        elif p.ndim <= 1 or name.endswith("bias") or "std_" in name:
            p.copy_(0.2 * noise + ("std_scale" in name or abs(centres[name] - 1) < 1e-3))
        else:
            gain = 1.0
            if "experts" in name and model.config.model_type == "gpt_oss":
                gain = 4.0 if "gate_up" in name else 0.1  # reaches the activation's clamp
            fan_in = p.shape[-1] if "experts" in name or "position_embedding" in name else p[0].numel()
            p.copy_(gain * noise / fan_in**0.5)


@dataclass(frozen=True)
class Recipe:
    config: Json
    # Only a model with a tower has one.
    processor: Callable[[], Processor] | None = None
    # Widths and heights that the processor does not resize.
    exact_sizes: Sequence[tuple[int, int]] = ()
    prompt_length: int = LONG_PROMPT
    fill: Randomize = around_defaults
    # Run on the folder once its results are recorded, so they must not change what it computes.
    edits: Sequence[Callable[[Path], None]] = ()
    # Also converted to 4-bit by mlx-lm.
    converted: bool = False
    # Added to the seed, where the usual one decodes few tokens before a near tie.
    seed: int = 0

    def auto_class(self) -> Any:
        return hf.AutoModelForImageTextToText if self.processor else causal_class(self.config)

    def reload(self, folder: Path, dtype: torch.dtype = torch.float32) -> hf.PreTrainedModel:
        return load(self.auto_class(), folder, dtype)

    def save(self, folder: Path) -> hf.PreTrainedModel:
        reader, token_ids = self.processor() if self.processor else (make_tokenizer(), {})
        model = save_random(self.auto_class(), self.config | token_ids, folder, self.fill)
        reader.save_pretrained(folder)
        return model

    def cases(self, model: hf.PreTrainedModel, folder: Path) -> list[Json]:
        if not self.processor:
            return text_cases(model, self.prompt_length)
        viewer = Viewer(model, self.processor()[0], folder)
        resized = viewer.resized_cases()
        # Qwen's models keep the last image's shift of positions, so these start from a fresh one.
        plain = cases_without_images(self.reload(folder), self.prompt_length)
        return plain + resized + (viewer.exact_cases(self.exact_sizes) if self.exact_sizes else [])

    def make(self, folder: Path) -> None:
        write_json(folder / "cases.json", self.cases(self.save(folder), folder))
        for edit in self.edits:
            edit(folder)
