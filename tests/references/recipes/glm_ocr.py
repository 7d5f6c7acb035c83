"""GLM-OCR."""

from functools import partial
from pathlib import Path

from common import Json
from layouts import editing_tensors
from processors import glm
from recipe import Recipe

from recipes.parts import COLOURS, NARROW, TIED, without
from recipes.qwen3_vl import limit_by_pixel_counts


def add_prediction_layer(folder: Path) -> None:
    """It is published after the last layer, and transformers does not save it."""
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors[name.replace(".layers.1.", ".layers.2.")] = tensors[name].clone()


TEXT = NARROW | {
    "model_type": "glm_ocr_text",
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_nextn_predict_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "mrope_section": [4, 6, 6],
        "partial_rotary_factor": 1.0,
        "rope_theta": 10000,
    },
}
OTHER = (
    without(TEXT, "head_dim", "num_nextn_predict_layers")
    | TIED
    | {
        "hidden_size": 48,
        "intermediate_size": 21,
        "num_attention_heads": 3,
        "hidden_act": "gelu",
        "rms_norm_eps": 0.01,
        "rope_parameters": {
            "rope_type": "default",
            "mrope_section": [1, 3, 2],
            "partial_rotary_factor": 0.75,
            "rope_theta": 30.0,
        },
    }
)
TOWER: Json = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "attention_bias": True,
    "patch_size": 4,
    "out_hidden_size": 32,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
OTHER_TOWER = TOWER | {
    "depth": 3,
    "hidden_size": 12,
    "intermediate_size": 19,
    "num_heads": 1,
    "attention_bias": False,
    "rms_norm_eps": 0.1,
    "spatial_merge_size": 3,
    "temporal_patch_size": 3,
    "rope_parameters": {"rope_type": "axial", "rope_theta": 20.0},
}
OTHER_PIXELS = COLOURS | {"patch_size": 4, "merge_size": 3, "temporal_patch_size": 3}

RECIPES = {
    "glm_ocr": Recipe(
        {"model_type": "glm_ocr", "text_config": TEXT, "vision_config": TOWER},
        partial(glm, "Glm46V", patch_size=4, size={"shortest_edge": 1024, "longest_edge": 4096}),
        exact_sizes=[(56, 24), (16, 40)],
        edits=[add_prediction_layer],
    ),
    # One image is enlarged to the bounds, and the other is shrunk.
    "glm_ocr-other": Recipe(
        {
            "model_type": "glm_ocr",
            "text_config": OTHER,
            "vision_config": OTHER_TOWER | {"hidden_act": "gelu", "out_hidden_size": 48},
        },
        partial(glm, "Glm46V", size={"shortest_edge": 9000, "longest_edge": 12000}, **OTHER_PIXELS),
        exact_sizes=[(72, 48), (36, 84)],
        edits=[limit_by_pixel_counts],  # as mlx-vlm writes them
    ),
    "glm_ocr_text": Recipe(without(TEXT, "num_nextn_predict_layers")),
}
