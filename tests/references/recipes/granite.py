"""Granite: dense, with experts, and the hybrid with and without them."""

from pathlib import Path

import transformers as hf
from families import RMS, SMALL, YARN
from layouts import write_tensors
from recipe import Recipe

from recipes.parts import TIED

# Milder than the published multipliers, under which random layers would hardly move the logits.
COMMON = RMS | {
    "attention_bias": False,
    "attention_multiplier": 0.35,
    "embedding_multiplier": 5,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.3,
}
OTHER = SMALL | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "attention_bias": True,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.5,
    "hidden_act": "gelu",
    "rms_norm_eps": 0.01,
    "rope_theta": 500.0,
    "rope_scaling": YARN,
}
DENSE = COMMON | {"model_type": "granite", "mlp_bias": False}
MOE = COMMON | {
    "model_type": "granitemoe",
    "intermediate_size": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
HYBRID = MOE | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "shared_intermediate_size": 64,
    "mamba_expand": 1,
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
    "mamba_chunk_size": 16,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
HYBRID_DENSE = (
    HYBRID
    | NO_EXPERTS
    | TIED
    | {
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "rope",
        "intermediate_size": 64,
        "embedding_multiplier": 2,
    }
)
HYBRID_OTHER = (
    HYBRID
    | OTHER
    | {
        "layer_types": ["attention", "mamba", "mamba"],
        "position_embedding_type": "rope",
        "intermediate_size": 16,
        "shared_intermediate_size": 24,
        "mamba_expand": 2,
        "mamba_n_heads": 8,
        "mamba_d_head": "auto",
        "mamba_n_groups": 2,
        "mamba_d_state": 8,
        "mamba_d_conv": 3,
        "mamba_conv_bias": False,
        "mamba_proj_bias": True,
        "time_step_limit": [0.3, 1.5],
    }
)
MOE_OTHER = MOE | OTHER | {"intermediate_size": 24, "num_local_experts": 5, "num_experts_per_tok": 3}


def name_as_in_memory(folder: Path) -> None:
    """As a trainer that saves the state dict names the experts and the router."""
    write_tensors(folder, hf.AutoModelForCausalLM.from_pretrained(folder).state_dict())


RECIPES = {
    "granite": Recipe(DENSE, converted=True),
    "granite-other": Recipe(DENSE | OTHER | TIED | {"mlp_bias": True}),
    "granitemoe": Recipe(MOE, converted=True),
    "granitemoe-other": Recipe(MOE_OTHER, edits=[name_as_in_memory]),
    "granitemoehybrid": Recipe(HYBRID, converted=True),
    "granitemoehybrid-dense": Recipe(HYBRID_DENSE, converted=True),
    "granitemoehybrid-other": Recipe(HYBRID_OTHER),
}
