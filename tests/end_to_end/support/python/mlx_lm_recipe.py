"""Convert a model with one of mlx-lm's mixed recipes.

mlx_lm_recipe.py RECIPE SOURCE TARGET
"""

import sys

from mlx_lm import convert

recipe, source, target = sys.argv[1:]
convert(source, target, quantize=True, q_group_size=32, quant_predicate=recipe)
