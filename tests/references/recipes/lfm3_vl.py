"""LFM3-VL."""

from functools import partial
from typing import Any

import transformers as hf
from processors import Processor, qwen
from recipe import Recipe

from recipes.lfm3 import LFM3, OTHER
from recipes.parts import COLOURS, FULL, TIED, UNTIED

# By default the third layer attends, and the others convolve.
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "patch_size": 8,
}
LFM3_VL = TIED | {
    "model_type": "lfm3_vl",
    "projector_hidden_size": 32,
    "text_config": LFM3,
    "vision_config": TOWER,
}
LFM3_VL_OTHER = UNTIED | {
    "model_type": "lfm3_vl",
    "projector_hidden_size": 21,
    "projector_hidden_act": "silu",
    "projector_bias": False,
    "text_config": OTHER,
    "vision_config": {
        "hidden_size": 24,
        "intermediate_size": 13,
        "num_hidden_layers": 3,
        "layer_types": [FULL, "conv", FULL],
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "conv_kernel_size": 5,
        "patch_size": 4,
        "temporal_patch_size": 3,
        "spatial_merge_size": 3,
        "norm_eps": 0.05,
        "rope_parameters": {"rope_type": "axial", "rope_theta": 20.0},
    },
}


def processor(**options: Any) -> Processor:
    """Qwen's parts, under LFM3-VL's class."""
    parts, ids = qwen(**options)
    whole = hf.Lfm3VlProcessor(
        parts.image_processor, parts.tokenizer, parts.video_processor, parts.chat_template
    )
    return whole, ids


RECIPES = {
    "lfm3_vl": Recipe(LFM3_VL, processor, exact_sizes=[(64, 32), (32, 48)]),
    "lfm3_vl-other": Recipe(
        LFM3_VL_OTHER,
        partial(
            processor, least=1500, most=3500, patch_size=4, merge_size=3, temporal_patch_size=3, **COLOURS
        ),
        exact_sizes=[(60, 36), (24, 72)],
    ),
}
