"""Kimi K2.5: Kimi K2 behind MoonViT."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers as hf
from common import TEMPLATE, read_json, write_json
from layouts import editing_tensors
from processors import Processor, token_ids, tokenizer_with
from recipe import Recipe

from recipes.latent import KIMI, OTHER
from recipes.parts import COLOURS, TIED, UNTIED

TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "patch_size": 6,
    "pos_emb_height": 8,
    "pos_emb_width": 8,
    "merge_kernel_size": [2, 2],
}
K25 = UNTIED | {
    "model_type": "kimi_k25",
    "projection_hidden_size": 16,
    "text_config": KIMI,
    "vision_config": TOWER,
}
K25_OTHER = TIED | {
    "model_type": "kimi_k25",
    "projection_hidden_size": 12,
    "projection_layer_norm_eps": 0.3,
    # transformers takes a `q_proj` here for the tower's.
    "text_config": KIMI | OTHER | {"model_type": "deepseek_v3", "q_lora_rank": 12},
    "vision_config": {
        "hidden_size": 12,
        "intermediate_size": 19,
        "num_attention_heads": 1,
        "num_hidden_layers": 3,
        "hidden_act": "silu",
        "patch_size": 4,
        "pos_emb_height": 5,
        "pos_emb_width": 5,
        "merge_kernel_size": [3, 3],
        "rope_parameters": {"rope_type": "axial", "rope_theta": 20.0},
    },
}


def processor(longest: int = 512, **options: Any) -> Processor:
    """`longest` counts the patches along a side."""
    names = {"image": "<|media_pad|>", "video": "<|kimi_k25_video_placeholder|>"}
    text = tokenizer_with("<|media_begin|>", "<|media_content|>", "<|media_end|>", *names.values())
    size = {"max_height": longest, "max_width": longest}
    pixels = hf.Kimi_K25ImageProcessor(size=size, **{"patch_size": 6, "max_patches": 80} | options)
    template = TEMPLATE.replace("IMAGE", "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>")
    return hf.Kimi_K25Processor(pixels, text, hf.Kimi_K25VideoProcessor(), template), token_ids(text, names)


def restore_published_names(folder: Path) -> None:
    """transformers saves the text model's layers as `blocks`, like the tower's, and moves two modules."""
    published = {
        "model.blocks.": "model.layers.",
        "model.mm_projector.": "mm_projector.",
        "encoder.patch_embed.": "patch_embed.",
    }
    with editing_tensors(folder) as tensors:
        for saved, name in published.items():
            for old in [old for old in tensors if saved in old]:
                tensors[old.replace(saved, name)] = tensors.pop(old)


def add_published_config(folder: Path) -> None:
    """The last case again, with the Hub's spelling of the config, which transformers does not read."""
    config = read_json(folder / "config.json")
    config["media_placeholder_token_id"] = config.pop("image_token_id")
    config["vision_config"]["mm_hidden_size"] = config.pop("projection_hidden_size")
    tower = config["vision_config"]
    for key in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"):
        tower[f"vt_{key}"] = tower.pop(key)
    for key in ("pos_emb_height", "pos_emb_width"):
        tower[f"init_{key}"] = tower.pop(key)
    write_json(folder / "config.published.json", config)
    cases = read_json(folder / "cases.json")
    write_json(folder / "cases.json", [*cases, cases[-1] | {"config": "config.published.json"}])


RECIPES = {
    "kimi_k25": Recipe(
        K25,
        processor,
        exact_sizes=[(72, 24), (36, 60)],
        edits=[restore_published_names, add_published_config],
        converted=True,
    ),
    "kimi_k25-other": Recipe(
        K25_OTHER,
        partial(processor, 14, patch_size=4, merge_size=3, max_patches=500, resample=2, **COLOURS),
        exact_sizes=[(48, 12), (24, 36)],
    ),
}
