"""SmolLM3."""

from families import YARN
from recipe import Recipe

from recipes.parts import NARROW, TIED, UNTIED

SMOLLM3 = (
    NARROW
    | TIED
    | {
        "model_type": "smollm3",
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "rope_theta": 5e6,
        "intermediate_size": 32,
    }
)
OTHER = (
    SMOLLM3
    | UNTIED
    | {
        "no_rope_layers": [0, 1, 0],
        "use_sliding_window": True,
        "sliding_window": 9,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 10,
        "num_key_value_heads": 1,
        "intermediate_size": 21,
        "hidden_act": "gelu",
        "rms_norm_eps": 0.01,
        "rope_theta": 100.0,
        "rope_scaling": YARN,
    }
)

RECIPES = {"smollm3": Recipe(SMOLLM3 | {"head_dim": 16}, converted=True), "smollm3-other": Recipe(OTHER)}
