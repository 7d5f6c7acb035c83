"""Laguna."""

from families import YARN
from recipe import Recipe

from recipes.parts import FULL, NARROW, SLIDE, TIED

PARTLY = YARN | {"rope_theta": 5e5, "partial_rotary_factor": 0.5}
WHOLLY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
# mlx-lm ignores `attention_factor`, so the checkpoint that it converts states none.
LAGUNA = NARROW | {
    "model_type": "laguna",
    "layer_types": [FULL, SLIDE],
    "sliding_window": 8,
    "num_attention_heads": 2,
    "num_attention_heads_per_layer": [2, 3],
    "num_key_value_heads": 1,
    "head_dim": 32,
    "gating": True,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "moe_routed_scaling_factor": 2.5,
    "partial_rotary_factor": 0.5,
    "rope_parameters": {FULL: PARTLY, SLIDE: WHOLLY, "original_max_position_embeddings": 16},
}
OTHER = (
    LAGUNA
    | TIED
    | {
        "num_hidden_layers": 3,
        "layer_types": [SLIDE, FULL, SLIDE],
        "mlp_layer_types": ["sparse", "dense", "sparse"],
        "num_attention_heads_per_layer": [4, 2, 6],
        "num_key_value_heads": 2,
        "head_dim": 8,
        "gating": "per-element",
        "attention_bias": True,
        "intermediate_size": 20,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 12,
        "moe_router_logit_softcapping": 0.7,
        "rms_norm_eps": 0.01,
        "rope_parameters": {FULL: PARTLY | {"attention_factor": 1.0, "rope_theta": 100.0}, SLIDE: WHOLLY},
    }
)

RECIPES = {"laguna": Recipe(LAGUNA, converted=True), "laguna-other": Recipe(OTHER)}
