"""Flint."""

from families import YARN
from recipe import Recipe

from recipes.parts import FULL, NARROW, SLIDE, TIED, without

FLINT = NARROW | {
    "model_type": "flint",
    "num_hidden_layers": 3,
    "layer_types": [FULL, SLIDE, FULL],
    "sliding_window": 9,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "mlp_only_layers": [0],
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "norm_topk_prob": True,
    "rope_theta": 1e4,
}
# Without `layer_types`, only the third and fourth of five layers slide.
OTHER = (
    without(FLINT, "layer_types")
    | TIED
    | {
        "num_hidden_layers": 5,
        "sliding_window": 5,
        "num_attention_heads": 3,
        "head_dim": 8,
        "attention_bias": True,
        "intermediate_size": 20,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [],
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 12,
        "norm_topk_prob": False,
        "rms_norm_eps": 0.01,
        "rope_theta": 100.0,
        "rope_scaling": YARN,
    }
)

RECIPES = {"flint": Recipe(FLINT), "flint-other": Recipe(OTHER)}
