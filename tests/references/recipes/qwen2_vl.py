"""Qwen2-VL and Qwen2.5-VL, whose published configs have the text model's fields at the top level."""

from functools import partial

from common import Json
from families import YARN
from processors import qwen
from recipe import Recipe

from recipes.parts import COLOURS, FULL, NARROW, SLIDE, TIED, without
from recipes.qwen3_vl import limit_by_pixel_counts

TEXT = NARROW | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    "use_sliding_window": False,
    "sliding_window": 4,
    "max_window_layers": 1,
}
OTHER = without(TEXT, "rms_norm_eps") | {
    "hidden_size": 36,
    "intermediate_size": 37,
    "num_attention_heads": 3,
    "hidden_act": "gelu",
    "rope_theta": 30.0,
    "rope_scaling": YARN | {"mrope_section": [1, 3, 2]},
    "use_sliding_window": True,
    "sliding_window": 40,
}
SHAPE: Json = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
OTHER_SHAPE: Json = {
    "depth": 3,
    "num_heads": 1,
    "hidden_act": "gelu",
    "patch_size": 4,
    "spatial_merge_size": 3,
    "temporal_patch_size": 1,
    "rope_parameters": {"rope_type": "axial", "rope_theta": 20.0},
}
WINDOWED = SHAPE | {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 44,
    "out_hidden_size": 32,
    "window_size": 16,
    "fullatt_block_indexes": [1],
}
# The window is rounded down to two tokens.
OTHER_WINDOWED = OTHER_SHAPE | {
    "hidden_size": 12,
    "intermediate_size": 19,
    "out_hidden_size": 36,
    "window_size": 33,
    "fullatt_block_indexes": [0, 7],
}


def usual(family: str, model_type: str, tower: Json, seed: int) -> Recipe:
    return Recipe(
        TEXT | {"model_type": model_type, "vision_config": tower},
        partial(qwen, 512, 2048, family, patch_size=4),
        exact_sizes=[(56, 24), (32, 48)],
        edits=[limit_by_pixel_counts],
        seed=seed,
    )


def other(family: str, config: Json) -> Recipe:
    return Recipe(
        config,
        partial(qwen, 1500, 3500, family, patch_size=4, merge_size=3, temporal_patch_size=1, **COLOURS),
        exact_sizes=[(60, 36), (12, 132)],
    )


RECIPES = {
    "qwen2_vl": usual(
        "Qwen2VL", "qwen2_vl", SHAPE | {"embed_dim": 32, "hidden_size": 32, "mlp_ratio": 2}, seed=1
    ),
    "qwen2_5_vl": usual("Qwen2_5_VL", "qwen2_5_vl", WINDOWED, seed=2),
    "qwen2_vl-other": other(
        "Qwen2VL",
        OTHER
        | TIED
        | {
            "model_type": "qwen2_vl",
            "vision_config": OTHER_SHAPE | {"embed_dim": 12, "hidden_size": 36, "mlp_ratio": 3},
        },
    ),
    "qwen2_5_vl-other": other(
        "Qwen2_5_VL",
        {
            "model_type": "qwen2_5_vl",
            "text_config": OTHER | TIED | {"layer_types": [SLIDE, FULL]},
            "vision_config": OTHER_WINDOWED,
        },
    ),
    "qwen2_vl_text": Recipe(TEXT | TIED | {"model_type": "qwen2_vl_text"}),
    "qwen2_5_vl_text": Recipe(without(TEXT, "rope_theta") | {"model_type": "qwen2_5_vl_text"}),
}
