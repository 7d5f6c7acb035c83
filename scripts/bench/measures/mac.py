"""mlxcel beside mlx-lm, on Metal.

On Linux mlx-lm has only MLX's slow reference kernels. There these measures take the same path with tiny
sizes, for scripts/mac-report to be tried, and their figures mean nothing.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import (
    IS_MAC,
    MLXCEL,
    PEER_SCRIPTS,
    SHAPES,
    SMOLLM2_360M,
    WORK,
    Json,
    Row,
    alternate,
    column,
    converted,
    mlxcel,
    pulled,
    run,
    smollm2,
    twin,
)
from peer_server import peer_server
from scaled_checkpoints import CHECKPOINTS, checkpoint

from . import everyday_requests
from .calibration import divergence_row, score
from .everyday import CHAT, MODELS, call
from .everyday_requests import KINDS, MAX_TOKENS
from .serving import server

# On Metal these are the only kernels.
MLX_OPERATIONS = os.environ | {"MLXCEL_KERNELS": "mlx"}
MLX_LM = sys.executable, "-m", "mlx_lm"
ROUNDS, PROMPT, GENERATED = (4, 512, 128) if IS_MAC else (1, 2, 2)


def speeds(name: str, model: Path, batch: int, *flags: object) -> Iterator[Row]:
    words = f"bench --num-trials 1 --prompt-tokens {PROMPT} --generation-tokens {GENERATED}"
    ours, theirs = alternate(
        ROUNDS,
        partial(mlxcel, words, model, "--batch-size", batch, *flags, env=MLX_OPERATIONS),
        lambda: json.loads(
            run(sys.executable, PEER_SCRIPTS / "with_mlx_lm.py", model, PROMPT, GENERATED, batch)
        ),
    )
    for phase in ("prefill", "decode"):
        title = f"{phase.capitalize()}, batch of {batch}, {name}"
        rates = column(ours, f"{phase}_tps"), column(theirs, f"{phase}_tps")
        yield Row(title, "mlx-lm", "tokens/s", *rates, None if flags else 1, random_weights="shape" in name)


def mlx_lm() -> Iterator[Row]:
    models = (
        {"SmolLM2 in bf16": smollm2(quantised=False), SHAPES["llama-3.2-1b"]: twin("llama-3.2-1b")}
        if IS_MAC
        else {"a tiny shape": checkpoint("llama")}
    )
    for name, model in models.items():
        for batch in (1, 8, 32):
            yield from speeds(name, model, batch)


def mlx_lm_experts() -> Iterator[Row]:
    """mlx-lm holds all of the experts in both cases."""
    model, name = checkpoint("qwen3_moe"), "Qwen3-30B-A3B shape in 8 layers" if IS_MAC else "a tiny shape"
    yield from speeds(name, model, 1)
    context = "--context-length", PROMPT + GENERATED + 1
    sizes = mlxcel("inspect", model, *context, env=MLX_OPERATIONS)
    limit = (sizes["weight_bytes"] + sizes["least_memory_bytes"]) // 2
    yield from speeds(
        f"{name}, with half of its experts in memory", model, 1, *context, "--memory-limit", limit
    )


def whole_request(address: str, body: Json) -> Json:
    started = time.perf_counter()
    tokens = call(address, CHAT, body)["usage"]["completion_tokens"]
    return {"tokens": tokens, "seconds": time.perf_counter() - started}


def mlx_lm_server() -> Iterator[Row]:
    """Both servers get the same everyday requests, but mlx-lm's holds no answer to its schema."""
    smollm = MODELS["smollm2-1.7b"]
    model = converted(pulled(smollm.hub_id), "smollm2-1.7b", smollm.form) if IS_MAC else checkpoint("llama")
    title, per_kind, tokens = (smollm.title, 3, MAX_TOKENS) if IS_MAC else ("a tiny shape", 1, 2)
    with (
        server(model=model, env=MLX_OPERATIONS) as (our_address, _),
        peer_server(*MLX_LM, "server", "--model", model) as their_address,
    ):
        results: dict[str, dict[str, list[Json]]] = {our_address: {}, their_address: {}}
        turns = list(results)
        for address in turns:
            whole_request(address, everyday_requests.read("warm-up")[0].body | {"max_tokens": 2})
        for request in everyday_requests.read("report"):
            if len(results[our_address].get(request.kind, [])) < per_kind:
                for address in turns:
                    result = whole_request(address, request.body | {"max_tokens": tokens})
                    results[address].setdefault(request.kind, []).append(result)
                turns.reverse()
    for kind, name in KINDS.items():
        ours, theirs = (
            [sum(column(side[kind], "tokens")) / sum(column(side[kind], "seconds"))]
            for side in results.values()
        )
        yield Row(f"Whole requests, {title}, {name}", "mlx-lm's server", "tokens/s", ours, theirs, at_least=1)


def mlx_lm_conversion() -> Iterator[Row]:
    """mlx-lm's better methods need a data set, so its plain conversion stands here."""
    original, title = (
        (pulled(SMOLLM2_360M), "SmolLM2-360M") if IS_MAC else (CHECKPOINTS / "llama", "a tiny model")
    )
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        ours, theirs, started = Path(scratch, "ours"), Path(scratch, "theirs"), time.perf_counter()
        brief = [] if IS_MAC else ["--calibration-tokens", "1024"]
        run(MLXCEL, "convert", original, "-q", "--calibrate", *brief, "--mlx-path", ours, env=MLX_OPERATIONS)
        minutes = (time.perf_counter() - started) / 60
        run(*MLX_LM, "convert", "--hf-path", original, "-q", "--mlx-path", theirs)
        yield Row(f"Time to calibrate {title}", "the limit", "minutes", [minutes], [5], at_most=1)
        scores = score(ours, original), score(theirs, original)
        yield divergence_row(f"{title} in 4 bits, calibrated", "mlx-lm's conversion", *scores, 0.4)
