"""Muse Glimmer, whose tower is saved and not used."""

from families import YARN
from recipe import Recipe

from recipes.parts import FULL, NARROW, SLIDE, TIED, UNTIED, without

TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "patch_size": 2,
    "pos_emb_height": 2,
    "pos_emb_width": 2,
}
WHOLE = {"model_type": "muse_glimmer", "vision_config": TOWER, "out_hidden_size": 32, "projector_hidden_size": 8}
TEXT = NARROW | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDE, FULL, SLIDE],
    "layer_rope_theta": [5e5, 0, 5e5],
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
    "sliding_window": 9,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "output_multiplier": 0.9,
    "final_logit_softcapping": 4.0,
}
# Without `layer_types`, the first and the last of five layers are global. The first of them rotates.
OTHER = (
    without(TEXT, "layer_types")
    | TIED
    | {
        "num_hidden_layers": 5,
        "layer_rope_theta": [100.0, 0, 100.0, 100.0, 0],
        "rope_parameters": YARN | {"rope_theta": 100.0},
        "sliding_window": 5,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 6,
        "attention_bias": True,
        "hidden_activation": "gelu",
        "intermediate_size": 20,
        "qk_scale_factor": 1.5,
        "rms_norm_eps": 0.01,
        "post_norm_eps": 0.2,
    }
)

RECIPES = {
    "muse_glimmer": Recipe(WHOLE | UNTIED | {"text_config": TEXT}),
    "muse_glimmer-other": Recipe(WHOLE | TIED | {"text_config": OTHER}),
}
