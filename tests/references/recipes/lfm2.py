"""LFM2, dense and with experts."""

from families import BASE, SMALL, YARN
from recipe import Recipe

from recipes.parts import FULL, UNTIED, without

COMMON = BASE | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", FULL, "conv"],
    "conv_L_cache": 3,
    "conv_bias": False,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
DENSE = COMMON | {
    "model_type": "lfm2",
    "block_dim": 64,
    "block_ff_dim": 160,
    "intermediate_size": 160,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 32,
}
MOE = COMMON | {
    "model_type": "lfm2_moe",
    "num_dense_layers": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "use_expert_bias": True,
    "routed_scaling_factor": 1.0,
}

# The older spellings: `full_attn_idxs`, `tie_embedding`, and `block_ff_dim`, which implies a width of 42.
DENSE_OTHER = without(DENSE, "layer_types", "intermediate_size", "tie_word_embeddings") | {
    "hidden_size": 32,
    "block_dim": 32,
    "num_hidden_layers": 4,
    "full_attn_idxs": [0, 3],
    "tie_embedding": False,
    "block_ff_dim": 44,
    "block_ffn_dim_multiplier": 1.3,
    "block_multiple_of": 7,
    "conv_L_cache": 4,
    "conv_bias": True,
    "num_key_value_heads": 1,
    "norm_eps": 0.01,
    "rope_theta": 100.0,
}
MOE_OTHER = (
    MOE
    | SMALL
    | UNTIED
    | {
        "layer_types": ["conv", "conv", FULL],
        "conv_L_cache": 2,
        "conv_bias": True,
        "num_dense_layers": 2,
        "num_attention_heads": 2,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "norm_topk_prob": False,
        "use_expert_bias": False,
        "routed_scaling_factor": 1.7,
        "norm_eps": 0.01,
        "rope_theta": 1e3,
        "rope_scaling": YARN,
    }
)

RECIPES = {
    "lfm2": Recipe(DENSE, converted=True),
    "lfm2_moe": Recipe(MOE, converted=True),
    "lfm2-other": Recipe(DENSE_OTHER),
    "lfm2_moe-other": Recipe(MOE_OTHER),
}
