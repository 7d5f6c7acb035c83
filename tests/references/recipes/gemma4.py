"""Gemma 4, with a tower and unified."""

from functools import partial

from common import Json
from families import BASE, SMALL
from processors import gemma4
from recipe import Recipe
from unread import add_gemma_shared_projections

from recipes.parts import FULL, SLIDE, UNTIED, without

COMMON = BASE | {
    "model_type": "gemma4_text",
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 64,
    "intermediate_size": 64,
    "sliding_window": 8,
    "rms_norm_eps": 1e-6,
    "final_logit_softcapping": 8.0,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": 320,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e4, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e3, "rope_type": "default"},
    },
}
EDGE = COMMON | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDE, FULL, SLIDE, SLIDE, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
LARGE = COMMON | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDE, SLIDE, FULL],
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}
MOE = LARGE | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
UNIFIED = without(LARGE, "num_kv_shared_layers", "use_double_wide_mlp") | {
    "model_type": "gemma4_unified_text"
}

TOWER: Json = {
    "model_type": "gemma4_vision",
    "hidden_size": 32,
    "intermediate_size": 64,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "patch_size": 4,
    "pooling_kernel_size": 3,
    "position_embedding_size": 64,
    "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"},
}
PATCHES: Json = {
    "model_type": "gemma4_unified_vision",
    "patch_size": 4,
    "pooling_kernel_size": 3,
    "mm_embed_dim": 64,
    "mm_posemb_size": 32,
    "output_proj_dims": 64,
}

# Everything that the published sizes have between them, in one model.
OTHER = (
    MOE
    | SMALL
    | UNTIED
    | {
        "num_hidden_layers": 5,
        "layer_types": [FULL, SLIDE, SLIDE, SLIDE, FULL],
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 6,
        "num_attention_heads": 4,
        "head_dim": 8,
        "global_head_dim": 12,
        "intermediate_size": 20,
        "num_experts": 3,
        "moe_intermediate_size": 8,
        "sliding_window": 21,
        "attention_bias": True,
        "final_logit_softcapping": None,
        "rms_norm_eps": 0.01,
        "rope_parameters": {
            "full_attention": {
                "partial_rotary_factor": 0.5,
                "rope_theta": 50.0,
                "rope_type": "proportional",
                "factor": 2.0,
            },
            "sliding_attention": {"rope_theta": 200.0, "rope_type": "linear", "factor": 4.0},
        },
    }
)
# The last layer is made global whatever the list says, and has its own count of key heads only under k_eq_v.
UNIFIED_OTHER = (
    without(UNIFIED, "rope_parameters")
    | SMALL
    | UNTIED
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDE, FULL, SLIDE, SLIDE],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "attention_k_eq_v": False,
        "use_bidirectional_attention": None,
        "head_dim": 12,
        "global_head_dim": 16,
        "intermediate_size": 19,
        "sliding_window": 5,
        "hidden_activation": "silu",
        "final_logit_softcapping": 3.0,
    }
)
# The position tables of these two reach the end of the thinnest image.
OTHER_TOWER = TOWER | {
    "hidden_size": 20,
    "intermediate_size": 28,
    "head_dim": 12,
    "num_key_value_heads": 1,
    "patch_size": 3,
    "pooling_kernel_size": 2,
    "position_embedding_size": 140,
    "use_clipped_linears": True,
    "standardize": True,
    "hidden_activation": "silu",
    "rms_norm_eps": 0.02,
    "rope_parameters": {"rope_theta": 20.0, "rope_type": "default"},
}
OTHER_PATCHES = PATCHES | {
    "patch_size": 2,
    "pooling_kernel_size": 2,
    "mm_embed_dim": 24,
    "mm_posemb_size": 140,
    "output_proj_dims": 24,
    "rms_norm_eps": 0.1,
}
AUDIO_TOWER = {
    "model_type": "gemma4_audio",
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [4, 2],
    "output_proj_dims": 8,
}


def with_tower(text: Json, tower: Json) -> Json:
    return {
        "model_type": "gemma4",
        "text_config": text,
        "vocab_size": 320,
        "audio_config": None,
        "vision_config": tower,
    }


def with_patches(text: Json, patches: Json) -> Json:
    return {
        "model_type": "gemma4_unified",
        "text_config": text,
        "audio_config": None,
        "vision_config": patches,
    }


RECIPES = {
    "gemma4": Recipe(with_tower(EDGE, TOWER | {"use_clipped_linears": True}), gemma4, converted=True),
    "gemma4-moe": Recipe(with_tower(MOE, TOWER | {"standardize": True}), gemma4, converted=True),
    "gemma4_unified": Recipe(with_patches(UNIFIED, PATCHES), partial(gemma4, "Gemma4Unified")),
    "gemma4-other": Recipe(
        with_tower(OTHER, OTHER_TOWER) | UNTIED | {"audio_config": AUDIO_TOWER},
        partial(gemma4, patch=3, pooling_kernel_size=2),
        exact_sizes=[(60, 42), (36, 66)],
        edits=[add_gemma_shared_projections],
    ),
    "gemma4_unified-other": Recipe(
        with_patches(UNIFIED_OTHER, OTHER_PATCHES)
        | UNTIED
        | {"audio_config": {"model_type": "gemma4_unified_audio", "audio_embed_dim": 8}},
        partial(gemma4, "Gemma4Unified", patch=2, tokens=140, pooling_kernel_size=2),
        exact_sizes=[(56, 40), (32, 68)],
    ),
    "gemma4_text": Recipe(
        EDGE
        | {
            "num_hidden_layers": 4,
            "layer_types": [SLIDE, FULL, SLIDE, FULL],
            "intermediate_size": 32,
            "head_dim": 16,
            "global_head_dim": 32,
            "sliding_window": 12,
            "final_logit_softcapping": 30.0,
        }
    ),
    "gemma4_text-moe": Recipe(
        without(MOE, "layer_types")
        | SMALL
        | {
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "head_dim": 8,
            "global_head_dim": 16,
            "num_global_key_value_heads": 2,
            "num_key_value_heads": 4,
            "num_experts": 5,
            "top_k_experts": 3,
            "moe_intermediate_size": 16,
            "sliding_window": 6,
        }
    ),
    "gemma4_unified_text": Recipe(
        UNIFIED
        | {
            "num_hidden_layers": 2,
            "layer_types": [SLIDE, FULL],
            "head_dim": 16,
            "global_head_dim": 32,
            "num_global_key_value_heads": None,
            "sliding_window": 10,
            "final_logit_softcapping": None,
        }
    ),
}
