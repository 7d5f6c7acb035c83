"""GLM-4.5's experts, under ordinary and under latent attention."""

from families import RMS, SMALL, YARN
from recipe import Recipe
from unread import add_glm_prediction_layer

from recipes.parts import TIED, WIDE_HEADS

COMMON = RMS | {
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.8,
}
MOE = (
    COMMON
    | WIDE_HEADS
    | {
        "model_type": "glm4_moe",
        "attention_bias": True,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
        "rope_scaling": None,
    }
)
LITE = COMMON | {
    "model_type": "glm4_moe_lite",
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}

OTHER = (
    SMALL
    | TIED
    | {
        "n_routed_experts": 6,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "norm_topk_prob": False,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 8,
        "rms_norm_eps": 0.01,
        "num_nextn_predict_layers": 1,
    }
)
MOE_OTHER = (
    MOE
    | OTHER
    | {
        "first_k_dense_replace": 0,
        "attention_bias": False,
        "use_qk_norm": False,
        "num_attention_heads": 3,
        "head_dim": 16,
        "partial_rotary_factor": 0.75,
        "rope_scaling": YARN,
        "hidden_act": "gelu",
    }
)
# transformers reads `mlp_layer_types` here, and never `first_k_dense_replace`.
LITE_OTHER = (
    LITE
    | OTHER
    | {
        "num_hidden_layers": 3,
        "mlp_layer_types": ["sparse", "dense", "sparse"],
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "kv_lora_rank": 20,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    }
)

RECIPES = {
    "glm4_moe": Recipe(MOE, converted=True),
    "glm4_moe_lite": Recipe(LITE, converted=True),
    "glm4_moe-other": Recipe(MOE_OTHER, edits=[add_glm_prediction_layer]),
    "glm4_moe_lite-other": Recipe(LITE_OTHER, edits=[add_glm_prediction_layer]),
}
