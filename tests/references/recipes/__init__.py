"""A recipe for each checkpoint, by its folder's name. Configs are spelled as the Hub spells them.

NAME-other has the options that NAME leaves at one value, in a model of half the width.
"""

from recipes import (
    cohere2_moe,
    deepseek_v4,
    flint,
    gemma4,
    glm4,
    glm5,
    gpt_oss,
    granite,
    inkling,
    laguna,
    latent,
    lfm2,
    lfm3,
    ling,
    minimax,
    mistral3,
    muse,
    prism,
    qwen3_5,
    qwen3_vl,
    qwen4,
    smollm3,
)

FAMILIES = (
    cohere2_moe,
    deepseek_v4,
    flint,
    gemma4,
    glm4,
    glm5,
    gpt_oss,
    granite,
    inkling,
    laguna,
    latent,
    lfm2,
    lfm3,
    ling,
    minimax,
    mistral3,
    muse,
    prism,
    qwen3_5,
    qwen3_vl,
    qwen4,
    smollm3,
)
RECIPES = {name: recipe for family in FAMILIES for name, recipe in family.RECIPES.items()}
