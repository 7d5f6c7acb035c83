"""Inkling 2 Mini with its tower. No image is resized, and none of them here is of whole tokens."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from common import ID, TEMPLATE, Json, make_tokenizer
from PIL import Image
from processors import Processor
from recipe import Recipe
from vision import Viewer

from recipes.inkling import OTHER, TEXT
from recipes.parts import COLOURS

TOWER = {
    "model_type": "inkling2_vision",
    "hidden_size": 16,
    "mlp_ratio": 2.0,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "native_patch_size": 8,
    "adapter_merge_size": 2,
    "posemb_grid_size": 6,
    "projection_hidden_dim": 32,
    "text_hidden_size": 32,
}
OTHER_TOWER = {
    "model_type": "inkling2_vision",
    "hidden_size": 12,
    "intermediate_size": 19,
    "num_hidden_layers": 3,
    "num_attention_heads": 1,
    "hidden_act": "silu",
    "layer_norm_eps": 0.05,
    "patch_size": 5,
    "spatial_merge_size": 3,
    "posemb_grid_size": 11,
    "projection_hidden_dim": 21,
    "projector_bias": True,
    "text_hidden_size": 32,
    "rope_parameters": {"rope_type": "axial", "rope_theta": 20.0},
}


def processor(side: int = 16, **options: Any) -> Processor:
    """`side` is a token's, in pixels."""
    pixels = hf.Inkling2ImageProcessor(size={"height": side, "width": side}, resample=3, **options)
    whole = hf.Inkling2Processor(pixels, make_tokenizer(), TEMPLATE.replace("IMAGE", "<image>"), "<image>")
    return whole, {"image_token_id": ID["<image>"]}


class WithTransparency(Recipe):
    """Adds an image through which the checkerboard shows."""

    def cases(self, model: hf.PreTrainedModel, folder: Path) -> list[Json]:
        assert self.processor
        cases = super().cases(model, folder)
        noise = torch.randint(0, 256, (21, 35, 4), dtype=torch.uint8)
        Image.fromarray(noise.numpy()).save(folder / "transparent.png")
        return [*cases, Viewer(model, self.processor()[0], folder).case(["transparent.png"], 2e-3)]


RECIPES = {
    "inkling2_loop": WithTransparency(
        {"model_type": "inkling2_loop", "text_config": TEXT, "vision_config": TOWER},
        processor,
        exact_sizes=[(50, 17), (32, 35)],
    ),
    # A large factor sets the padding well apart from black.
    "inkling2_loop-other": WithTransparency(
        {"model_type": "inkling2_loop", "text_config": OTHER, "vision_config": OTHER_TOWER},
        partial(processor, 15, rescale_factor=0.02, **COLOURS),
        exact_sizes=[(46, 16), (7, 30)],
    ),
}
