"""Ministral 3, and Mistral 3's tower over it and over Mistral."""

from functools import partial
from pathlib import Path

from common import Json
from families import BASE, RMS, SMALL
from layouts import editing_json
from processors import pixtral
from recipe import Recipe

from recipes.parts import COLOURS, UNTIED, WIDE_HEADS

ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.5,
}
MINISTRAL = (
    BASE
    | WIDE_HEADS
    | {
        "model_type": "ministral3",
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "tie_word_embeddings": True,
        "rope_parameters": ROPE,
    }
)
TOWER: Json = {
    "model_type": "pixtral",
    "hidden_size": 32,
    "intermediate_size": 64,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "hidden_act": "silu",
    "image_size": 64,
    "patch_size": 8,
    "rope_theta": 1e4,
}
MISTRAL3 = {
    "model_type": "mistral3",
    "text_config": MINISTRAL,
    "spatial_merge_size": 2,
    "vision_feature_layer": -1,
    "multimodal_projector_bias": False,
    "vision_config": TOWER,
}

# The projector's norm takes the text model's epsilon, and the tower's norms do not.
OTHER = (
    MISTRAL3
    | UNTIED
    | {
        "text_config": RMS
        | SMALL
        | {"model_type": "mistral", "head_dim": 12, "sliding_window": 24, "rms_norm_eps": 0.05},
        "spatial_merge_size": 3,
        "vision_feature_layer": -2,
        "multimodal_projector_bias": True,
        "projector_hidden_act": "silu",
        "vision_config": TOWER
        | {
            "hidden_size": 24,
            "intermediate_size": 20,
            "head_dim": 8,
            "num_attention_heads": 3,
            "num_hidden_layers": 3,
            "hidden_act": "gelu",
            "image_size": 72,
            "patch_size": 4,
            "rope_theta": 50.0,
        },
    }
)


def leave_tying_unsaid(folder: Path) -> None:
    """The outer config then defaults to a tied head, but transformers uses the stored one."""
    with editing_json(folder / "config.json") as config:
        del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]


RECIPES = {
    "mistral3": Recipe(MISTRAL3, pixtral, converted=True),
    "mistral3-other": Recipe(
        OTHER,
        partial(pixtral, 72, patch=4, merge=3, **COLOURS),
        exact_sizes=[(60, 36), (24, 48)],
        edits=[leave_tying_unsaid],
    ),
    "ministral3": Recipe(
        MINISTRAL
        | UNTIED
        | {
            "intermediate_size": 64,
            "head_dim": 32,
            "rope_parameters": ROPE
            | {
                "rope_theta": 1e6,
                "factor": 32.0,
                "original_max_position_embeddings": 32,
                "llama_4_scaling_beta": 0.3,
            },
        }
    ),
    "ministral3-other": Recipe(
        MINISTRAL
        | SMALL
        | {
            "num_attention_heads": 3,
            "head_dim": 10,
            "intermediate_size": 37,
            "sliding_window": 9,
            "hidden_act": "gelu",
            "rms_norm_eps": 0.01,
            "rope_parameters": ROPE
            | {
                "rope_theta": 100.0,
                "factor": 8.0,
                "beta_fast": 2.0,
                "mscale_all_dim": 0.5,
                "original_max_position_embeddings": 7,
                "llama_4_scaling_beta": 0.2,
            },
        }
    ),
}
