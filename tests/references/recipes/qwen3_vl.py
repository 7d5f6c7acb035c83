"""Qwen3-VL, dense and with experts."""

from functools import partial
from pathlib import Path

from common import Json
from families import RMS, SMALL, YARN
from layouts import editing_json, transpose_experts
from processors import qwen
from recipe import Recipe

from recipes.parts import COLOURS, TIED, WIDE_HEADS, without

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TOWER: Json = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "patch_size": 8,
    "num_position_embeddings": 36,
    "out_hidden_size": 64,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "deepstack_visual_indexes": [],
}
SMALL_TOWER = TOWER | {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 20,
    "patch_size": 4,
    "out_hidden_size": 32,
}
DEEP_TOWER = TOWER | {"deepstack_visual_indexes": [0, 1]}


def three_axes(*section: int) -> Json:
    return {"mrope_interleaved": True, "mrope_section": list(section)}


def limit_by_pixel_counts(folder: Path) -> None:
    """The older spelling of the limits, which overrides `size`."""
    with editing_json(folder / "processor_config.json") as config:
        images = config["image_processor"]
        images["min_pixels"], images["max_pixels"] = (
            images["size"]["shortest_edge"],
            images["size"]["longest_edge"],
        )
        images["size"] = {"shortest_edge": 64, "longest_edge": 256}


DENSE = (
    RMS
    | WIDE_HEADS
    | {
        "model_type": "qwen3_vl_text",
        "num_hidden_layers": 3,
        "rope_scaling": {"rope_type": "default"} | three_axes(12, 10, 10),
    }
)
MOE = DENSE | EXPERTS | {"model_type": "qwen3_vl_moe_text", "moe_intermediate_size": 48}

DENSE_OTHER = (
    DENSE
    | SMALL
    | TIED
    | {
        "num_attention_heads": 3,
        "head_dim": 12,
        "intermediate_size": 37,
        "attention_bias": True,
        "hidden_act": "gelu",
        "rms_norm_eps": 0.01,
        "rope_theta": 30.0,
        "rope_scaling": YARN | three_axes(3, 1, 2),
    }
)
# 2I equals H, so only `down_proj` tells how the experts are stacked.
MOE_OTHER = (
    without(MOE, "head_dim")
    | SMALL
    | {
        "num_hidden_layers": 4,
        "num_key_value_heads": 2,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "attention_bias": True,
        "rope_theta": 5.0,
        "rope_scaling": {"rope_type": "default"} | three_axes(5, 2, 1),
    }
)

RECIPES = {
    "qwen3_vl": Recipe(
        {"model_type": "qwen3_vl", "text_config": DENSE, "vision_config": DEEP_TOWER}, qwen, seed=1
    ),
    "qwen3_vl_moe": Recipe(
        {"model_type": "qwen3_vl_moe", "text_config": MOE, "vision_config": DEEP_TOWER},
        qwen,
        edits=[transpose_experts],
    ),
    "qwen3_vl-other": Recipe(
        TIED
        | {
            "model_type": "qwen3_vl",
            "text_config": DENSE_OTHER,
            "vision_config": SMALL_TOWER
            | {
                "depth": 4,
                "hidden_size": 8,
                "num_heads": 1,
                "spatial_merge_size": 3,
                "temporal_patch_size": 1,
                "num_position_embeddings": 16,
                "hidden_act": "silu",
                "deepstack_visual_indexes": [0, 2, 3],
            },
        },
        partial(qwen, 1500, 3500, patch_size=4, merge_size=3, temporal_patch_size=1, **COLOURS),
        exact_sizes=[(60, 36), (24, 72)],
        edits=[limit_by_pixel_counts],
        seed=3,
    ),
    "qwen3_vl_moe-other": Recipe(
        {
            "model_type": "qwen3_vl_moe",
            "text_config": MOE_OTHER,
            "vision_config": SMALL_TOWER
            | {
                "hidden_size": 24,
                "spatial_merge_size": 1,
                "patch_size": 6,
                "num_position_embeddings": 81,
                "deepstack_visual_indexes": [1],
            },
        },
        partial(qwen, 500, 1500, patch_size=6, merge_size=1),
        exact_sizes=[(42, 18), (18, 30)],
        edits=[transpose_experts],
        seed=3,
    ),
    "qwen3_vl_text": Recipe(
        DENSE
        | TIED
        | {
            "num_hidden_layers": 2,
            "intermediate_size": 64,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "rope_theta": 5e6,
            "rope_scaling": {"rope_type": "default"} | three_axes(6, 5, 5),
        }
    ),
    # 2I equals H here too, in the other layout.
    "qwen3_vl_moe_text": Recipe(
        MOE
        | {
            "num_hidden_layers": 2,
            "intermediate_size": 64,
            "moe_intermediate_size": 32,
            "mlp_only_layers": [0],
            "num_attention_heads": 4,
            "head_dim": 16,
            "rope_scaling": YARN | three_axes(4, 2, 2),
        }
    ),
}
