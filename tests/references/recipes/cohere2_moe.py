"""North Mini Code."""

from recipe import Recipe

from recipes.parts import FULL, NARROW, SLIDE, TIED, UNTIED, without

NORTH = (
    NARROW
    | TIED
    | {
        "model_type": "cohere2_moe",
        "num_hidden_layers": 3,
        "layer_types": [FULL, SLIDE, FULL],
        "sliding_window": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "first_k_dense_replace": 1,
        "prefix_dense_intermediate_size": 64,
        "prefix_dense_sliding_window_pattern": 1,
        "intermediate_size": 32,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "expert_selection_fn": "sigmoid",
        "norm_topk_prob": False,
        "layer_norm_eps": 0.5,
        "logit_scale": 1.0,
        "rope_theta": 5e4,
    }
)
# Layer norms, a dense layer that slides and one without positions, and shared experts that are averaged in.
OTHER = (
    without(NORTH, "layer_types", "rms_norm_eps", "prefix_dense_intermediate_size")
    | UNTIED
    | {
        "num_hidden_layers": 4,
        "first_k_dense_replace": 2,
        "prefix_dense_sliding_window_pattern": 2,
        "sliding_window_pattern": 2,
        "sliding_window": 5,
        "num_attention_heads": 3,
        "head_dim": 8,
        "attention_bias": True,
        "intermediate_size": 8,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "num_shared_experts": 2,
        "layer_norm_eps": 0.01,
        "logit_scale": 1.5,
        "rope_theta": 100.0,
    }
)
SOFTMAX = (
    OTHER
    | TIED
    | {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "expert_selection_fn": "softmax",
        "num_shared_experts": 1,
        "shared_expert_combination_strategy": "sum",
    }
)

RECIPES = {
    "cohere2_moe": Recipe(NORTH),
    "cohere2_moe-other": Recipe(OTHER),
    "cohere2_moe-softmax": Recipe(SOFTMAX),
}
