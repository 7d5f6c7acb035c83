"""LFM3."""

from recipe import Recipe

from recipes.parts import FULL, NARROW, SLIDE, TIED, UNTIED, without

# As in the published config, the rule is `default`, under which transformers ignores the factor.
LFM3 = (
    without(NARROW, "rms_norm_eps")
    | TIED
    | {
        "model_type": "lfm3",
        "num_hidden_layers": 3,
        "layer_types": [SLIDE, "conv", FULL],
        "sliding_window": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "intermediate_size": 32,
        "conv_L_cache": 7,
        "norm_eps": 1e-5,
        "use_sandwich_norm": True,
        "rope_parameters": {
            FULL: {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
            SLIDE: {"rope_type": "default", "rope_theta": 1e4},
        },
    }
)
# The defaults are a sliding layer as the fifth, and proportional RoPE in the third.
OTHER = (
    without(LFM3, "layer_types", "rope_parameters")
    | UNTIED
    | {
        "num_hidden_layers": 5,
        "sliding_window": 5,
        "num_attention_heads": 3,
        "head_dim": 12,
        "intermediate_size": 12,
        "conv_L_cache": 4,
        "conv_bias": True,
        "attention_bias": True,
        "use_sandwich_norm": False,
        "use_attention_gate": False,
        "norm_eps": 0.01,
    }
)

RECIPES = {"lfm3": Recipe(LFM3), "lfm3-other": Recipe(OTHER)}
