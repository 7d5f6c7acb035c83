"""Tensors that published files hold and that take no part in the model's own predictions."""

from pathlib import Path

import torch
import transformers as hf
from layouts import Tensors, editing_tensors


def noise(*shape: int) -> torch.Tensor:
    return (torch.randn(shape) / shape[-1] ** 0.5).bfloat16()


def alike(tensors: Tensors, source: str, target: str) -> Tensors:
    """Noise under `target`, in the shapes of the tensors under `source`."""
    made = {
        target + name.removeprefix(source): noise(*tensors[name].shape)
        for name in sorted(tensors)
        if name.startswith(source)
    }
    assert made, f"nothing under {source}"
    return made


def text_config(folder: Path) -> hf.PreTrainedConfig:
    return hf.AutoConfig.from_pretrained(folder).get_text_config()


def add_qwen_prediction_layer(folder: Path) -> None:
    config = text_config(folder)
    width, attending = config.hidden_size, config.layer_types.index("full_attention")
    stack = "model" if config.model_type == "qwen3_next" else "model.language_model"
    with editing_tensors(folder) as tensors:
        tensors |= alike(tensors, f"{stack}.layers.{attending}.", "mtp.layers.0.")
        tensors["mtp.fc.weight"] = noise(width, 2 * width)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{norm}.weight"] = noise(width)


def add_glm_prediction_layer(folder: Path) -> None:
    """It is numbered as if it were one more layer of the stack."""
    config = text_config(folder)
    width, layer = config.hidden_size, f"model.layers.{config.num_hidden_layers}."
    with editing_tensors(folder) as tensors:
        tensors |= alike(tensors, f"model.layers.{config.num_hidden_layers - 1}.", layer)
        tensors[f"{layer}eh_proj.weight"] = noise(width, 2 * width)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"{layer}{norm}.weight"] = noise(width)
        for table in ("embed_tokens", "shared_head.head"):
            tensors[f"{layer}{table}.weight"] = noise(config.vocab_size, width)


def add_gemma_shared_projections(folder: Path) -> None:
    """Layers that reuse earlier keys and values are published with projections of their own."""
    config = text_config(folder)
    kinds = config.layer_types
    with editing_tensors(folder) as tensors:
        for layer in range(len(kinds) - config.num_kv_shared_layers, len(kinds)):
            source, target = (
                f"model.language_model.layers.{index}.self_attn."
                for index in (kinds.index(kinds[layer]), layer)
            )
            tensors |= alike(tensors, source, target) | tensors
