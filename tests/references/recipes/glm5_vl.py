"""GLM-5.3 with its tower, whose clamps are low enough to bite."""

from functools import partial

from processors import glm
from recipe import Recipe

from recipes.glm5 import NEXT, NEXT_OTHER
from recipes.glm_ocr import OTHER_PIXELS, OTHER_TOWER, TOWER
from recipes.parts import TIED

RECIPES = {
    # One image is shrunk, and the other is only padded.
    "glm5_next": Recipe(
        {
            "model_type": "glm5_next",
            "text_config": NEXT,
            "vision_config": TOWER | {"projection_intermediate_size": 64, "swiglu_limit": 1.0},
        },
        partial(glm, "Glm5Next", patch_size=4, min_image_tokens=4, max_image_tokens=48),
        exact_sizes=[(56, 24), (16, 40)],
    ),
    # One image is enlarged. Both are padded to cells of two tokens a side.
    "glm5_next-other": Recipe(
        TIED
        | {
            "model_type": "glm5_next",
            "text_config": NEXT_OTHER,
            "vision_config": OTHER_TOWER | {"projection_intermediate_size": 23, "swiglu_limit": 0.5},
        },
        partial(
            glm, "Glm5Next", patch_expand_factor=2, min_image_tokens=7, max_image_tokens=12, **OTHER_PIXELS
        ),
        exact_sizes=[(96, 48), (72, 72)],
    ),
}
