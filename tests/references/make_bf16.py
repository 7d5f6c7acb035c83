#!/usr/bin/env python3
"""Record what each checkpoint must give in bfloat16, and how far rounding may move that.

    make_bf16.py FIXTURES_DIR MLX_PYTHON [NAME ...]

`logprobs` are transformers' in float32, or mlx-lm's for a quantised checkpoint. `rounding` is the
upper quartile of that program's own error when it computes them in bfloat16.
"""

import json
import subprocess
import sys
from pathlib import Path

import families
import torch
import transformers as hf
from causal import causal_class
from common import ORDINARY, Json, load, read_json
from llada import LLADA_NAMES
from mxfp4 import load_unpacked
from PIL import Image
from recipes import RECIPES
from safetensors.torch import load_file

# bfloat16 cannot count past 256, so only the positions after that are scored.
CONTEXT = 256
SCORED = 256
SCORED_AFTER_AN_IMAGE = 96
TOKENS = [ORDINARY[(index * index * 31 + index * 17) % 251] for index in range(CONTEXT + SCORED + 1)]
QUESTION = "Describe this picture: what is in it, which colours does it have, and where was it taken?"
DTYPES = [torch.float32, torch.bfloat16]


def summarise(tokens: list[int], logits: list[torch.Tensor], scored: int) -> Json:
    """`logits` has a row for each token, in float32 and in bfloat16."""
    exact, rounded = (rows[-scored - 1 : -1].float().log_softmax(-1) for rows in logits)
    return {
        "rounding": round(float((rounded - exact).abs().quantile(0.75)), 5),
        "logprobs": [round(score, 4) for score in exact[range(scored), tokens[-scored:]].tolist()],
    }


def text_logits(folder: Path, dtype: torch.dtype) -> torch.Tensor:
    config = read_json(folder / "config.json")
    if config.get("quantization_config", {}).get("quant_method") == "mxfp4":
        model = load_unpacked(folder, dtype)
    elif folder.name in RECIPES:
        model = RECIPES[folder.name].reload(folder, dtype)
    else:
        model = load(causal_class(config), folder, dtype)
    return model(torch.tensor([TOKENS]), use_cache=False).logits[0]


def diffusion_logits(folder: Path, dtype: torch.dtype) -> torch.Tensor:
    config = hf.LlamaConfig(**families.RMS | {"tie_word_embeddings": folder.name == "illada"})
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    stored = load_file(folder / "model.safetensors")
    for name, parameter in model.named_parameters():
        if folder.name == "llada":
            for usual, own in LLADA_NAMES.items():
                name = name.replace(usual, own)
        parameter.copy_(stored[name])
    unmasked = torch.zeros(1, 1, len(TOKENS), len(TOKENS), dtype=dtype)
    return model.eval()(torch.tensor([TOKENS]), attention_mask=unmasked, use_cache=False).logits[0]


def quantised_logits(folder: Path, dtype: torch.dtype, python: str) -> torch.Tensor:
    command = [python, str(Path(__file__).with_name("mlx_logits.py")), str(folder)]
    command += [str(dtype).removeprefix("torch."), *map(str, TOKENS)]
    return torch.tensor(json.loads(subprocess.check_output(command)))


def vision_record(folder: Path) -> Json:
    """The question's tokens, which follow the image."""
    processor = hf.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [[Image.open(folder / "wide.png")]]
    inputs = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")

    def logits(dtype: torch.dtype) -> torch.Tensor:
        if folder.name in RECIPES:
            model = RECIPES[folder.name].reload(folder, dtype)
        else:
            model = load(hf.AutoModelForImageTextToText, folder, dtype)
        typed = {
            key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()
        }
        return model(**typed, use_cache=False).logits[0]

    tokens = inputs["input_ids"][0].tolist()
    return summarise(tokens, [logits(dtype) for dtype in DTYPES], SCORED_AFTER_AN_IMAGE)


def has_tower(name: str) -> bool:
    return RECIPES[name].processor is not None if name in RECIPES else name in families.VISION


def recorded_names(checkpoints: Path) -> list[str]:
    """All but a vision family's other checkpoints, which transformers cannot always read back."""
    names = sorted(folder.name for folder in checkpoints.iterdir())
    names = [name for name in names if not name.endswith("-mlxvlm")]
    return [name for name in names if not (has_tower(name) and name.endswith("-other"))]


def record(folder: Path, python: str) -> Json:
    if has_tower(folder.name):
        return vision_record(folder)
    if folder.name in families.TEXT or folder.name in RECIPES:
        logits = [text_logits(folder, dtype) for dtype in DTYPES]
    elif "-mlx" in folder.name:
        logits = [quantised_logits(folder, dtype, python) for dtype in DTYPES]
    else:
        logits = [diffusion_logits(folder, dtype) for dtype in DTYPES]
    return summarise(TOKENS, logits, SCORED)


def main() -> None:
    fixtures, python, *names = sys.argv[1:]
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    path = Path(fixtures, "bf16.json")
    records = json.loads(path.read_text()) if names else {}
    records |= {"tokens": TOKENS, "question": QUESTION}
    for name in names or recorded_names(Path(fixtures, "checkpoints")):
        records[name] = record(Path(fixtures, "checkpoints", name), python)
        print(name, records[name]["rounding"])
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in records.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
