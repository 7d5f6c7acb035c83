"""MiniMax M2."""

from families import RMS, SMALL, YARN
from recipe import Recipe

from recipes.parts import TIED, WIDE_HEADS, without

M2 = (
    RMS
    | WIDE_HEADS
    | {
        "model_type": "minimax_m2",
        "intermediate_size": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rotary_dim": 32,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": True,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
    }
)
# `rotary_dim` stands alone, as it does in the published configs.
OTHER = (
    without(M2, "partial_rotary_factor")
    | SMALL
    | TIED
    | {
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rotary_dim": 12,
        "intermediate_size": 24,
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "hidden_act": "gelu",
        "rms_norm_eps": 0.01,
        "rope_theta": 500.0,
        "rope_scaling": YARN,
    }
)

RECIPES = {"minimax_m2": Recipe(M2, converted=True), "minimax_m2-other": Recipe(OTHER)}
