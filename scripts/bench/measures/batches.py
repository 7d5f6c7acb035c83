"""Batches of 1, 8 and 32 sequences."""

import os
from collections.abc import Iterator
from functools import partial

from harness import (
    IS_MAC,
    SHAPES,
    Row,
    alternate,
    column,
    mlxcel,
    smollm2,
    twin,
)

from .peers import mlx_lm_run

SIZES = (1, 8, 32)
# On Metal these are the only kernels.
MLX_OPERATIONS = os.environ | {"MLXCEL_KERNELS": "mlx"}


def mlx_lm_batches() -> Iterator[Row]:
    # On a processor MLX's operations make a few tokens a second, so there this only tries the path.
    shape, prompt, generated, rounds = ("llama-3.2-1b", 512, 128, 4) if IS_MAC else ("smollm2-135m", 2, 2, 1)
    for name, find, env in [
        ("SmolLM2 in bf16", partial(smollm2, quantised=False), MLX_OPERATIONS),
        (SHAPES[shape], partial(twin, shape), None),
    ]:
        model = find()
        for size in SIZES:
            words = f"bench --num-trials 1 --prompt-tokens {prompt} --generation-tokens {generated}"
            ours, theirs = alternate(
                rounds,
                partial(mlxcel, words, model, "--batch-size", size, env=env),
                partial(mlx_lm_run, model, prompt, generated, size),
            )
            for phase in ("prefill", "decode"):
                title = f"{phase.capitalize()}, batch of {size}, {prompt} + {generated} tokens, {name}"
                speeds = column(ours, f"{phase}_tps"), column(theirs, f"{phase}_tps")
                yield Row(title, "mlx-lm", "tokens/s", *speeds, random_weights="shape" in name)
