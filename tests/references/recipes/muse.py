"""Muse Glimmer."""

from functools import partial
from typing import Any

import transformers as hf
from common import TEMPLATE, Json
from families import YARN
from processors import Processor, token_ids, tokenizer_with
from recipe import Recipe

from recipes.parts import COLOURS, FULL, NARROW, SLIDE, TIED, UNTIED, without


def processor(**options: Any) -> Processor:
    names = {"image": "<|patch|>", "video": "<|video|>"}
    text = tokenizer_with("<|image_start|>", "<|image_end|>", *names.values())
    pixels, video = hf.MuseGlimmerImageProcessor(**options), hf.MuseGlimmerVideoProcessor()
    whole = hf.MuseGlimmerProcessor(pixels, video, text, TEMPLATE.replace("IMAGE", names["image"]))
    return whole, token_ids(text, names)


# Windows of three patches cut through tokens, and are ragged at both edges.
TOWER: Json = {
    "model_type": "muse_glimmer_vision",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["window_attention", FULL, "window_attention"],
    "num_attention_heads": 2,
    "patch_size": 4,
    "pos_emb_height": 3,
    "pos_emb_width": 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}
# Without `layer_types`, the fourth layer and the last are global.
OTHER_TOWER = without(TOWER, "layer_types") | {
    "hidden_size": 12,
    "intermediate_size": 19,
    "num_hidden_layers": 6,
    "num_attention_heads": 1,
    "hidden_act": "silu",
    "layer_norm_eps": 0.1,
    "patch_size": 2,
    "patch_temporal": 3,
    "merge_size": 3,
    "pos_emb_height": 7,
    "pos_emb_width": 7,
    "rope_parameters": {"rope_type": "default", "rope_theta": 20.0},
}
WHOLE = {"model_type": "muse_glimmer", "out_hidden_size": 128, "projector_hidden_size": 32}
OTHER_WHOLE = WHOLE | {"out_hidden_size": 108, "projector_hidden_size": 21, "projector_hidden_act": "silu"}
TEXT = NARROW | {
    "model_type": "muse_glimmer_text",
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
    "muse_glimmer": Recipe(
        WHOLE | UNTIED | {"text_config": TEXT, "vision_config": TOWER},
        partial(processor, patch_size=4, max_image_tokens=30),
        exact_sizes=[(40, 32), (16, 56)],
        seed=1,
    ),
    "muse_glimmer-other": Recipe(
        OTHER_WHOLE | TIED | {"text_config": OTHER, "vision_config": OTHER_TOWER},
        partial(
            processor,
            patch_size=2,
            temporal_patch_size=3,
            merge_size=3,
            max_image_tokens=90,
            resample=3,
            **COLOURS,
        ),
        exact_sizes=[(36, 18), (12, 30)],
        seed=4,
    ),
    "muse_glimmer_text": Recipe(TEXT),
}
