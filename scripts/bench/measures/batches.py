"""Batches of 1, 8 and 32 sequences."""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import (
    IS_MAC,
    PEER_SCRIPTS,
    ROOT,
    SHAPES,
    Json,
    Row,
    alternate,
    column,
    mlxcel,
    run,
    smollm2,
    twin,
)

from .peers import mlx_lm_run

SIZES = (1, 8, 32)
# On Metal these are the only kernels.
MLX_OPERATIONS = os.environ | {"MLXCEL_KERNELS": "mlx"}
CHECKPOINTS = ROOT / "tests/fixtures/checkpoints"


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


def text_families() -> Iterator[Path]:
    """The tiny checkpoint of each family that decodes text alone."""
    for file in sorted(CHECKPOINTS.glob("*/config.json")):
        config, name = json.loads(file.read_text()), file.parent.name
        if config.get("model_type") == name and "vision_config" not in config and "llada" not in name:
            yield file.parent


def launches() -> Iterator[Row]:
    def step(model: Path, flags: str) -> Json:
        words = f"bench --num-trials 1 --prompt-tokens 1 --generation-tokens 1 {flags}"
        return mlxcel(words, model, env=MLX_OPERATIONS)["decode_step"]

    counts = {
        model.name: {size: step(model, f"--batch-size {size}")["batch_primitives"] for size in SIZES}
        for model in text_families()
    }
    for size, smaller, limit in [(8, 1, 2), (32, 8, 1.25)]:
        _, name = max((count[size] / count[smaller], name) for name, count in counts.items())
        title = (
            f"Primitives in a decode step of {size} sequences, the worst of {len(counts)} families (`{name}`)"
        )
        ours, baseline = counts[name][size], counts[name][smaller]
        yield Row(title, f"a batch of {smaller}", "", [ours], [baseline], at_most=limit, random_weights=True)

    script = PEER_SCRIPTS / "count_with_mlx_lm.py"
    theirs = json.loads(run(sys.executable, script, *text_families()))
    alone = {name: step(CHECKPOINTS / name, "--dtype f32")["primitives"] for name in theirs}
    _, name = max((alone[name] / theirs[name], name) for name in theirs)
    title = f"Primitives in a decode step of one sequence, the worst of {len(theirs)} families (`{name}`)"
    yield Row(title, "mlx-lm", "", [alone[name]], [theirs[name]], at_most=1, random_weights=True)
