"""Qwen4 with its tower. The three model types differ only in their text models."""

from functools import partial

from layouts import stack_experts
from processors import qwen
from recipe import Recipe

from recipes.parts import COLOURS, TIED
from recipes.qwen3_vl import SMALL_TOWER
from recipes.qwen4 import DENSE, EXPERTS, MOE, OTHER

TOWER = SMALL_TOWER | {"model_type": "qwen4_exp"}
OTHER_TOWER = TOWER | {
    "hidden_size": 8,
    "num_heads": 1,
    "spatial_merge_size": 3,
    "temporal_patch_size": 1,
    "num_position_embeddings": 16,
    "hidden_act": "silu",
    # This generation has no DeepStack, whatever the config says.
    "deepstack_visual_indexes": [0],
}

RECIPES = {
    "qwen4_exp": Recipe(
        {"model_type": "qwen4_exp", "text_config": EXPERTS, "vision_config": TOWER},
        partial(qwen, 512, 2048, patch_size=4),
        exact_sizes=[(56, 24), (16, 40)],
        edits=[stack_experts],
        seed=2,
    ),
    "qwen4_exp-other": Recipe(
        TIED | {"model_type": "qwen4_exp", "text_config": EXPERTS | OTHER, "vision_config": OTHER_TOWER},
        partial(qwen, 1500, 3500, patch_size=4, merge_size=3, temporal_patch_size=1, **COLOURS),
        exact_sizes=[(60, 36), (24, 72)],
    ),
    "qwen4": Recipe(
        TIED
        | {
            "model_type": "qwen4",
            "text_config": DENSE | OTHER | MOE | {"model_type": "qwen4_text"},
            "vision_config": OTHER_TOWER | {"model_type": "qwen4", "spatial_merge_size": 2},
        },
        partial(qwen, 512, 2048, patch_size=4, temporal_patch_size=1),
    ),
    "qwen4_moe": Recipe(
        TIED
        | {
            "model_type": "qwen4_moe",
            "text_config": EXPERTS | TIED | {"model_type": "qwen4_moe_text", "moe_intermediate_size": 8},
            "vision_config": OTHER_TOWER | {"model_type": "qwen4_moe", "spatial_merge_size": 2},
        },
        partial(qwen, 512, 2048, patch_size=4, temporal_patch_size=1),
    ),
}
