"""GLM-5, and the text model of GLM-5.3. Prompts are longer than the indexers' budgets."""

from families import YARN
from recipe import Recipe

from recipes.parts import LINEAR, NARROW, TIED, without

SHARED = NARROW | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    # With fewer heads, keys tie at a score of 0.
    "index_n_heads": 16,
    "index_head_dim": 8,
    "index_topk": 12,
}
OTHER = TIED | {
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 10,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "attention_bias": True,
    "intermediate_size": 20,
    "moe_intermediate_size": 8,
    "n_shared_experts": 2,
    "n_group": 2,
    "norm_topk_prob": False,
    "rms_norm_eps": 0.01,
    "index_n_heads": 15,
    "index_head_dim": 6,
    "index_topk": 6,
}
# With the fields that mlx-vlm needs.
DSA = SHARED | {
    "model_type": "glm_moe_dsa",
    "qk_rope_head_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
    "first_k_dense_replace": 1,
    "indexer_types": ["full", "shared"],
    "attention_bias": False,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
}
DSA_OTHER = (
    without(DSA, "indexer_types")
    | OTHER
    | {
        "rope_parameters": YARN | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 0.5},
        "mlp_layer_types": ["sparse", "dense", "dense", "sparse"],
        "index_topk_freq": 2,
    }
)
NEXT = SHARED | {
    "model_type": "glm5_next_text",
    "layer_types": [LINEAR, "deepseek_sparse_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    "head_dim": 0,
    "qk_rope_head_dim": 0,
    "linear_attn_config": {
        "num_heads": 2,
        "head_dim": 16,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
    },
    "swiglu_limit": 1.0,
    "hc_mult": 4,
    "index_kpool": 4,
}
NEXT_OTHER = (
    without(NEXT, "linear_attn_config")
    | OTHER
    | {
        "layer_types": ["full_attention", "full_attention", "indexed_attention", LINEAR],
        "mlp_layer_types": ["sparse", "dense", "dense", "sparse"],
        "index_topk_pattern": "FSFF",
        "linear_num_heads": 3,
        "linear_head_dim": 6,
        "linear_conv_kernel_dim": 3,
        "linear_lower_bound": None,
        "swiglu_limit": 0.5,
        "hc_mult": 3,
        "hc_eps": 0.01,
        "hc_sinkhorn_iters": 3,
        "index_kpool": 3,
    }
)

RECIPES = {
    "glm_moe_dsa": Recipe(DSA),
    "glm_moe_dsa-other": Recipe(DSA_OTHER),
    "glm5_next_text": Recipe(NEXT),
    # With the usual seed a token repeats, and pools of it tie exactly.
    "glm5_next_text-other": Recipe(NEXT_OTHER, seed=1),
}
