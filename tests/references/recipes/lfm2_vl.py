"""LFM2-VL. Its tiles have more patches than the grid of positions, and its thumbnails fewer along a side."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers as hf
from common import ID, TEMPLATE
from layouts import editing_tensors
from processors import Processor, tokenizer_with
from recipe import Recipe

from recipes.lfm2 import DENSE, DENSE_OTHER
from recipes.parts import COLOURS, UNTIED

TOWER = {
    "model_type": "siglip2_vision_model",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_patches": 36,
    "patch_size": 4,
    "vision_use_head": False,
}
LFM2_VL = {
    "model_type": "lfm2_vl",
    "downsample_factor": 2,
    "projector_hidden_size": 32,
    "text_config": DENSE | {"hidden_size": 32, "block_dim": 32, "block_ff_dim": 96, "intermediate_size": 96},
    "vision_config": TOWER,
}
OTHER = UNTIED | {
    "model_type": "lfm2_vl",
    "downsample_factor": 3,
    "projector_hidden_size": 21,
    "projector_hidden_act": "silu",
    "projector_bias": False,
    "projector_use_layernorm": False,
    "text_config": DENSE_OTHER,
    "vision_config": TOWER
    | {
        "hidden_size": 15,
        "intermediate_size": 22,
        "num_attention_heads": 3,
        "num_patches": 121,
        "patch_size": 3,
        "hidden_act": "gelu",
        "layer_norm_eps": 0.05,
        "vision_use_head": True,
    },
}


def processor(**options: Any) -> Processor:
    tags = [f"<|img_row_{row}_col_{column}|>" for row in (1, 2, 3) for column in (1, 2, 3)]
    # The published config says that nothing is resized, which transformers overrules.
    usual = {
        "do_resize": False,
        "resample": 3,
        "encoder_patch_size": 4,
        "tile_size": 32,
        "max_tiles": 6,
        "min_image_tokens": 4,
        "max_image_tokens": 16,
    }
    pixels = hf.Lfm2VlImageProcessor(**usual | options)
    whole = hf.Lfm2VlProcessor(
        pixels, tokenizer_with("<|img_thumbnail|>", *tags), TEMPLATE.replace("IMAGE", "<image>")
    )
    return whole, {"image_token_id": ID["<image>"]}


def restore_published_names(folder: Path) -> None:
    """transformers saves the tower without its inner module, `vision_model`."""
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if "vision_tower." in name]:
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)


RECIPES = {
    "lfm2_vl": Recipe(LFM2_VL, processor, exact_sizes=[(56, 16), (16, 24)], edits=[restore_published_names]),
    # The first exact image is cut into tiles, and the second is taken whole.
    "lfm2_vl-other": Recipe(
        OTHER,
        partial(
            processor,
            resample=2,
            encoder_patch_size=3,
            downsample_factor=3,
            tile_size=18,
            min_tiles=3,
            max_tiles=8,
            use_thumbnail=False,
            min_image_tokens=3,
            max_image_tokens=10,
            max_pixels_tolerance=1.2,
            **COLOURS,
        ),
        exact_sizes=[(54, 36), (18, 45)],
    ),
}
