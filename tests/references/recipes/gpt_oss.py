"""gpt-oss, dense and as OpenAI packs it."""

from families import RMS, SMALL, YARN
from mxfp4 import PackedExperts
from recipe import Recipe

from recipes.parts import FULL, SLIDE, TIED, WIDE_HEADS

GPT_OSS = (
    RMS
    | WIDE_HEADS
    | {
        "model_type": "gpt_oss",
        "attention_bias": True,
        "intermediate_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "layer_types": [SLIDE, FULL],
        "sliding_window": 8,
        "swiglu_limit": 7.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 32,
            "truncate": False,
        },
    }
)
OTHER = (
    GPT_OSS
    | SMALL
    | TIED
    | {
        "num_hidden_layers": 3,
        "layer_types": [FULL, SLIDE, SLIDE],
        "sliding_window": 5,
        "attention_bias": False,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 10,
        "intermediate_size": 24,
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "swiglu_limit": 3.0,
        "swiglu_alpha": 0.8,
        "rms_norm_eps": 0.01,
        "rope_theta": 500.0,
        "rope_scaling": YARN,
    }
)
PACKED = PackedExperts()

RECIPES = {
    "gpt_oss": Recipe(GPT_OSS),
    "gpt_oss-original": Recipe(GPT_OSS, fill=PACKED.fill, edits=[PACKED.store], converted=True),
    "gpt_oss-other": Recipe(OTHER),
}
