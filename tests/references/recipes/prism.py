"""Ternary Bonsai 2. Published packs have blocks of 512 and more, which would need a far larger model."""

from hadamard import MODEL_TYPE, PackRecipe
from processors import qwen

from recipes.parts import TIED, UNTIED
from recipes.qwen3_5 import DENSE, LONG, delta_heads
from recipes.qwen3_vl import SMALL_TOWER

TEXT = (
    DENSE | delta_heads(2, 16, 4, 32) | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
)
QWEN3_5 = {
    "model_type": "qwen3_5",
    "vision_config": SMALL_TOWER | {"out_hidden_size": 128, "depth": 1, "patch_size": 8},
}

RECIPES = {
    MODEL_TYPE: PackRecipe(QWEN3_5 | UNTIED | {"text_config": TEXT}, qwen, prompt_length=LONG),
    f"{MODEL_TYPE}-other": PackRecipe(
        QWEN3_5 | TIED | {"text_config": TEXT | TIED},
        prompt_length=LONG,
        schema_version=1,
        shares_signs=False,
        blocks=(("down_proj", 256), ("k_proj", 0), ("up_proj", 32)),
    ),
}
