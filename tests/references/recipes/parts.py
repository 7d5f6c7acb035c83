"""Pieces of config that several families share."""

from common import Json
from families import BASE

SLIDE, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
# Metal fuses attention only for heads of 64 or more.
WIDE_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
# The smallest sizes that groups of 32 divide.
NARROW = BASE | {"hidden_size": 32, "intermediate_size": 64, "rms_norm_eps": 1e-5}
TIED = {"tie_word_embeddings": True}
UNTIED = {"tie_word_embeddings": False}
# Differs by channel, so that swapped channels show.
COLOURS: Json = {"image_mean": [0.4, 0.5, 0.7], "image_std": [0.3, 0.6, 0.4]}


def without(config: Json, *keys: str) -> Json:
    """Leaves those settings to their defaults, or to another spelling."""
    return {key: value for key, value in config.items() if key not in keys}
