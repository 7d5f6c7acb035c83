"""A recipe for each checkpoint, by its folder's name. Configs are spelled as the Hub spells them.

NAME-other has the options that NAME leaves at one value, in a model of half the width.
"""

from recipes import gemma4, glm4, gpt_oss, granite, lfm2, minimax, mistral3, qwen3_5, qwen3_vl

RECIPES = {
    name: recipe
    for family in (qwen3_5, qwen3_vl, gemma4, gpt_oss, mistral3, lfm2, glm4, minimax, granite)
    for name, recipe in family.RECIPES.items()
}
