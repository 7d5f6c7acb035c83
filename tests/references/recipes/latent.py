"""The families that take DeepSeek V3's latent attention: Mistral Small 4 and Kimi K2."""

from families import YARN
from recipe import Recipe

from recipes.mistral3 import ROPE
from recipes.parts import NARROW, TIED

LATENT = NARROW | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
OTHER = TIED | {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": None,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "rope_interleave": False,
    "attention_bias": True,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 8,
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "norm_topk_prob": False,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 0.01,
}

MISTRAL4 = LATENT | {"model_type": "mistral4", "rope_parameters": ROPE}
MISTRAL4_OTHER = (
    MISTRAL4
    | OTHER
    | {
        "rope_parameters": ROPE
        | {
            "rope_theta": 100.0,
            "mscale_all_dim": 0.5,
            "original_max_position_embeddings": 7,
            "llama_4_scaling_beta": 0.2,
            "partial_rotary_factor": 0.4,
        },
    }
)
KIMI = LATENT | {
    "model_type": "kimi_k2",
    "routed_scaling_factor": 2.827,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_theta": 5e4,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}

RECIPES = {
    "mistral4": Recipe(MISTRAL4, converted=True),
    "mistral4-other": Recipe(MISTRAL4_OTHER),
    "kimi_k2": Recipe(KIMI),
    "kimi_k2-other": Recipe(KIMI | OTHER),
}
