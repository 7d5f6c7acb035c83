"""The families with a gated delta rule: Qwen3-Next, and Qwen3.5 dense and with experts."""

from functools import partial

from common import Json
from families import BASE, SMALL, YARN
from layouts import stack_experts
from processors import qwen
from recipe import Recipe
from unread import add_qwen_prediction_layer

from recipes.parts import COLOURS, FULL, LINEAR, TIED, WIDE_HEADS, without
from recipes.qwen3_vl import EXPERTS, SMALL_TOWER, TOWER, three_axes

# Crosses two boundaries of the delta rule's chunks.
LONG = 150


def delta_heads(keys: int, key_width: int, values: int, value_width: int) -> Json:
    return {
        "linear_key_head_dim": key_width,
        "linear_value_head_dim": value_width,
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
    }


def rope(theta: float, share: float, *section: int) -> Json:
    return {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": share} | three_axes(
        *section
    )


DELTA = (
    BASE
    | WIDE_HEADS
    | {
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "linear_conv_kernel_dim": 4,
    }
    | delta_heads(2, 32, 4, 16)
)
NEXT = (
    DELTA
    | EXPERTS
    | {
        "model_type": "qwen3_next",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e4,
        "norm_topk_prob": True,
        "shared_expert_intermediate_size": 64,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }
)
# So low a theta that every axis of the positions turns enough to show.
DENSE = DELTA | {"model_type": "qwen3_5_text", "rope_parameters": rope(3.0, 0.25, 3, 3, 2)}
MOE = DENSE | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}

NEXT_OTHER = (
    NEXT
    | SMALL
    | TIED
    | delta_heads(2, 12, 6, 10)
    | {
        "num_hidden_layers": 4,
        "layer_types": [LINEAR, FULL, LINEAR, LINEAR],
        "linear_conv_kernel_dim": 3,
        "num_attention_heads": 3,
        "head_dim": 16,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
        "rope_scaling": YARN,
        "rms_norm_eps": 0.01,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "norm_topk_prob": False,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 20,
    }
)
DENSE_OTHER = (
    DENSE
    | SMALL
    | delta_heads(3, 8, 3, 20)
    | {
        "layer_types": [FULL, LINEAR, LINEAR],
        "linear_conv_kernel_dim": 2,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "intermediate_size": 37,
        "attention_bias": True,
        "hidden_act": "gelu",
        "rms_norm_eps": 0.01,
        "rope_parameters": rope(30.0, 1.0, 3, 1, 2) | YARN,
        "mtp_num_hidden_layers": 1,
    }
)
MOE_OTHER = (
    MOE
    | SMALL
    | TIED
    | delta_heads(1, 16, 3, 8)
    | {
        "full_attention_interval": 3,
        "linear_conv_kernel_dim": 5,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_experts": 3,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 20,
        "rope_parameters": rope(5.0, 0.75, 2, 2, 2),
        "mtp_num_hidden_layers": 1,
    }
)

RECIPES = {
    "qwen3_next": Recipe(NEXT, converted=True),
    "qwen3_5": Recipe(
        {"model_type": "qwen3_5", "text_config": DENSE | TIED, **TIED, "vision_config": TOWER},
        qwen,
        prompt_length=LONG,
        converted=True,
    ),
    "qwen3_5_moe": Recipe(
        {"model_type": "qwen3_5_moe", "text_config": MOE, "vision_config": TOWER},
        qwen,
        prompt_length=LONG,
        edits=[stack_experts],
        converted=True,
    ),
    "qwen3_next-other": Recipe(NEXT_OTHER, prompt_length=LONG, edits=[add_qwen_prediction_layer]),
    "qwen3_5-other": Recipe(
        {
            "model_type": "qwen3_5",
            "text_config": DENSE_OTHER,
            "vision_config": SMALL_TOWER
            | {
                "hidden_size": 12,
                "num_heads": 1,
                "spatial_merge_size": 3,
                "temporal_patch_size": 3,
                "num_position_embeddings": 25,
            },
        },
        partial(qwen, 3000, 6000, patch_size=4, merge_size=3, temporal_patch_size=3, **COLOURS),
        exact_sizes=[(84, 36), (48, 72)],
        seed=2,
        prompt_length=LONG,
        edits=[add_qwen_prediction_layer],
    ),
    "qwen3_5_moe-other": Recipe(
        TIED
        | {
            "model_type": "qwen3_5_moe",
            "text_config": MOE_OTHER,
            "vision_config": SMALL_TOWER | {"num_position_embeddings": 144, "hidden_act": "silu"},
        },
        partial(qwen, 256, 2000, patch_size=4),
        exact_sizes=[(40, 24), (8, 48)],
        prompt_length=LONG,
        edits=[add_qwen_prediction_layer],
    ),
    # The published models' width of delta heads.
    "qwen3_5_text": Recipe(
        DENSE
        | TIED
        | delta_heads(1, 128, 1, 128)
        | {
            "num_hidden_layers": 2,
            "intermediate_size": 64,
            "head_dim": 32,
            "rope_parameters": rope(1e7, 0.5, 3, 3, 2),
        },
        prompt_length=LONG,
    ),
    "qwen3_5_moe_text": Recipe(
        without(MOE, "full_attention_interval")
        | delta_heads(1, 32, 2, 32)
        | {
            "num_hidden_layers": 2,
            "layer_types": [LINEAR, FULL],
            "head_dim": 32,
            "num_experts": 3,
            "shared_expert_intermediate_size": 32,
            "rope_parameters": rope(1e4, 0.25, 2, 1, 1),
        },
        prompt_length=LONG,
    ),
}
