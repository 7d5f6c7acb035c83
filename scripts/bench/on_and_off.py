"""Time each choice that only a Mac can settle, on and off. scripts/mac-report runs it.

On Linux it takes the same path with tiny models, and its figures mean nothing.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harness import IS_MAC, Json, alternate, column, mlxcel
from measures.serving import post, server
from scaled_checkpoints import checkpoint

ROUNDS = 6 if IS_MAC else 2


@dataclass
class Choice:
    """`on` and `off` are the environment of each side. A run is a family, a prompt's length and a batch."""

    title: str
    runs: list[tuple[str, int, int]]
    off: dict[str, str]
    on: dict[str, str] = field(default_factory=dict)
    flags: str = ""


def without(optimization: str) -> dict[str, str]:
    return {"MLXCEL_DISABLE": optimization}


CHOICES = [
    Choice(
        "Writing in place behind a running pass, against waiting for each token",
        [("llama", 512, 1), ("llama", 8192, 1), ("llama", 512, 8)],
        # Waiting rules out large command buffers, so neither side has them.
        on=without("large-command-buffers"),
        off=without("pipelining"),
    ),
    Choice(
        "Large command buffers, against MLX's own",
        [("llama", 512, 1), ("qwen3_moe", 512, 1), ("qwen3_moe", 512, 8)],
        off=without("large-command-buffers"),
    ),
    Choice(
        "MLX_SDPA_D512_MIN_KL=0, which is not the default, against MLX's own value",
        [("gemma4_text", 512, 1), ("gemma4_text", 8192, 1), ("gemma4_text", 2048, 8)],
        on={"MLX_SDPA_D512_MIN_KL": "0"},
        off={},
    ),
    Choice("A window's size, against a mask", [("gemma4_text", 8192, 1)], off=without("window-size")),
    Choice(
        "Heads as a batch axis over a quantised cache, against heads as rows",
        [("llama", 8192, 1), ("qwen3_moe", 8192, 1), ("llama", 2048, 8)],
        off=without("batched-heads"),
        flags="--kv-bits 8",
    ),
    Choice(
        "Spare buffers up to a memory limit, against 32 MiB of them",
        [("llama", 8192, 1)],
        off=without("spare-buffers"),
        flags="--memory-limit 4GB",
    ),
    Choice(
        "One product over the experts' outputs, against a multiplication and a sum",
        [("qwen3_moe", 2048, 1), ("qwen3_moe", 512, 8)],
        off=without("expert-product"),
    ),
    Choice(
        "More or wider dispatches, against copies of slices",
        [("llama", 512, 8), ("qwen3_moe", 512, 8), ("gemma4_text", 512, 8)],
        off=without("uncopied-slices"),
    ),
    Choice(
        "Convolving the state early, against joining it with the token",
        [("nemotron_h", 512, 1), ("nemotron_h", 512, 8)],
        off=without("early-convolution"),
    ),
    Choice(
        "Compiled chains, against their parts",
        [("llama", 512, 1), ("qwen3_moe", 512, 1), ("gemma4_text", 512, 1)],
        on={} if IS_MAC else {"MLXCEL_COMPILE": "1"},
        off={"MLX_DISABLE_COMPILE": "1"},
    ),
]


def environment(changes: dict[str, str]) -> dict[str, str]:
    """This process's, with MLX's operations and no other setting of mlxcel's or MLX's than `changes`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("MLXCEL_", "MLX_"))}
    return kept | {"MLXCEL_KERNELS": "mlx"} | changes


def compare(title: str, measure: Callable[[dict[str, str]], Json], choice: Choice) -> None:
    """Print each figure's ratio of on to off, from runs that take turns."""
    on, off = alternate(ROUNDS, *(partial(measure, environment(side)) for side in (choice.on, choice.off)))
    print(f"  {title}")
    for key in on[0]:
        ratios = sorted(a / b for a, b in zip(column(on, key), column(off, key), strict=True))
        medians = [statistics.median(column(side, key)) for side in (on, off)]
        print(
            f"    {key}: {statistics.median(ratios):.3f} times ({ratios[0]:.3f} to {ratios[-1]:.3f}); "
            f"{medians[0]:.1f} on, {medians[1]:.1f} off",
            flush=True,
        )


def speeds(family: str, words: str, env: dict[str, str]) -> Json:
    report = mlxcel(words, checkpoint(family), env=env)
    return {
        "prefill, tokens/s": report["prefill_tps"],
        "decode, tokens/s": report["decode_tps"],
        "peak memory, MB": report["peak_memory_bytes"] / 1e6,
    }


def time_choice(choice: Choice) -> None:
    for family, prompt, batch in choice.runs:
        prompt, generated = (prompt, 128) if IS_MAC else (prompt // 128, 4)
        words = f"bench --num-trials 1 --prompt-tokens {prompt} --generation-tokens {generated}"
        measure = partial(speeds, family, f"{words} --batch-size {batch} {choice.flags}")
        compare(f"{family}, batch of {batch}, {prompt} + {generated} tokens", measure, choice)


def two_models(env: dict[str, str]) -> Json:
    """The times of a long prompt alone, and of another model's short request beside one."""
    models, length = [checkpoint("gemma4_text"), checkpoint("llama")], 8192 if IS_MAC else 1024
    with server("--model", str(models[1]), model=models[0], env=env) as (address, _):

        def first_token(model: Path, prompt: list[int]) -> float:
            body, started = {"model": str(model), "prompt": prompt, "max_tokens": 1}, time.perf_counter()
            if not post(address, "/v1/completions", body):
                raise RuntimeError(f"the server refused a request to {model.name}")
            return 1e3 * (time.perf_counter() - started)

        for model in models:
            first_token(model, [3] * 200)
        alone = first_token(models[0], [4] * length)
        with ThreadPoolExecutor() as pool:
            long = pool.submit(first_token, models[0], [5] * length)
            time.sleep(alone / 1e3 / 16)
            short = first_token(models[1], [6] * 8)
            long.result()
    return {"the long prompt alone, ms": alone, "the short request beside it, ms": short}


def time_two_models(choice: Choice) -> None:
    compare("gemma4_text and llama in one server", two_models, choice)


def main() -> int:
    slices = Choice("Slices of a long pass, against the whole pass", [], off=without("time-slices"))
    status = 0
    for measure, choice in [*((time_choice, choice) for choice in CHOICES), (time_two_models, slices)]:
        print(choice.title, flush=True)
        try:
            measure(choice)
        except RuntimeError as error:
            print(f"  FAILED: {error}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
