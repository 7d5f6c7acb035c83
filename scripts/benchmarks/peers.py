"""mlxcel against llama.cpp, mlx-lm and transformers."""

import json
import os
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import (
    IS_MAC,
    ROOT,
    SHAPES,
    WORK,
    Json,
    Row,
    alternate,
    bench,
    column,
    in_turns,
    mlxcel,
    run,
    smollm2,
    twin,
)

HERE = Path(__file__).parent
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def llama_bench(gguf: Path) -> Json:
    """Each speed with and without flash attention, decoding after the prompt as ours does."""
    program = WORK / "llama.cpp/llama-bench"
    if not program.exists():
        run("scripts/build_llama_bench.sh", program.parent)
    speeds = {}
    for key, flags in [("prefill_tps", "-p 512 -n 0"), ("decode_tps", "-p 0 -n 64 -d 512")]:
        results = json.loads(run(program, "-m", gguf, *f"-t 2 -r 1 -fa 0,1 -o json {flags}".split()))
        speeds[key] = column(results, "avg_ts")
    return speeds


def ik_llama_bench(program: str, gguf: Path) -> Json:
    """Each speed with the weights as they are stored, and repacked as they load."""
    results = []
    for repack in (0, 1):
        flags = f"-t 2 -r 1 -rtr {repack} -o json -p 512 -n 0 -gp 512,64"
        results += json.loads(run(program, "-m", gguf, *flags.split()))
    return {
        "prefill_tps": [result["avg_ts"] for result in results if not result["n_gen"]],
        "decode_tps": [result["avg_ts"] for result in results if result["n_gen"]],
    }


def llama_cpp() -> Iterator[Row]:
    peers = {"llama.cpp": llama_bench}
    if program := os.environ.get("IK_LLAMA_BENCH"):
        peers["ik_llama.cpp"] = partial(ik_llama_bench, program)
    for shape, rounds, decode_targets in (
        [] if IS_MAC else [("llama-3.2-1b", 6, (1.2, 1.0)), ("smollm2-135m", 12, (1.35, 1.05))]
    ):
        model = twin(shape)
        sides = [partial(measure, model.with_name("q4_0.gguf")) for measure in peers.values()]
        sides.insert(1, partial(bench, model, 512, 64, "--num-trials 1 --threads 2"))
        results = in_turns(rounds, sides)
        ours = results.pop(1)
        for peer, theirs, decode_target in zip(peers, results, decode_targets, strict=False):
            for phase, target in [("prefill", 1.0), ("decode", decode_target)]:
                key = f"{phase}_tps"
                by_setting = zip(*(result[key] for result in theirs), strict=True)
                yield Row(
                    f"{phase.capitalize()}, {SHAPES[shape]}",
                    f"{peer} Q4_0",
                    "tokens/s",
                    column(ours, key),
                    list(max(by_setting, key=statistics.median)),
                    at_least=target,
                    random_weights=True,
                )


def mlx_lm_run(model: Path, prompt: int, generated: int) -> Json:
    return json.loads(run(sys.executable, HERE / "with_mlx_lm.py", model, prompt, generated))


def mlx_lm() -> Iterator[Row]:
    # On a processor, mlx-lm would take minutes over a longer prompt.
    sizes, targets = ((512, 128), (1.0, 1.0)) if IS_MAC else ((64, 16), (10.0, 5.0))
    models = [("SmolLM2 in bf16", smollm2(quantised=False)), ("SmolLM2 in 4 bits", smollm2(quantised=True))]
    models += [(SHAPES[shape], twin(shape)) for shape in ("llama-3.2-1b", "llama-3.1-8b") if IS_MAC]
    for name, model in models:
        ours, theirs = alternate(
            6 if IS_MAC else 2, partial(bench, model, *sizes), partial(mlx_lm_run, model, *sizes)
        )
        for phase, target in zip(("prefill", "decode"), targets, strict=True):
            speeds = column(ours, f"{phase}_tps"), column(theirs, f"{phase}_tps")
            yield Row(
                f"{phase.capitalize()}, {name}",
                "mlx-lm",
                "tokens/s",
                *speeds,
                at_least=target,
                random_weights="shape" in name,
            )


def graph() -> Iterator[Row]:
    model, stock = smollm2(quantised=True), os.environ | {"MLXCEL_KERNELS": "mlx"}
    ours, theirs = alternate(
        4,
        lambda: mlxcel("bench --prompt-tokens 1 --generation-tokens 1 --num-trials 1", model, env=stock)[
            "decode_step"
        ],
        lambda: mlx_lm_run(model, 1, 2),
    )
    for key, title, unit, scale, target in [
        ("primitives", "Primitives in a decode step with MLX's operations, SmolLM2 in 4 bits", "", 1, 1),
        ("build_seconds", "Host time to build that step", "ms", 1e3, 0.5),
    ]:
        yield Row(title, "mlx-lm", unit, column(ours, key, scale), column(theirs, key, scale), at_most=target)


def vision() -> Iterator[Row]:
    python, image = os.environ.get("TORCH_PYTHON"), ROOT / "tests/fixtures/cat.png"
    if not python:
        print("skipped: TORCH_PYTHON names no Python with torch and transformers", file=sys.stderr)
        return

    def first_token() -> Json:
        answer = mlxcel("generate -n 1 --max-image-tiles 5", SMOLVLM, "--image", image, "-p", "What is this?")
        return {"seconds": len(answer["prompt_token_ids"]) / answer["prefill_tps"]}

    ours, theirs = alternate(
        6, first_token, lambda: json.loads(run(python, HERE / "with_transformers.py", SMOLVLM, image))
    )
    times = column(ours, "seconds"), column(theirs, "seconds")
    yield Row(
        "Time to the first token, SmolVLM with 5 tiles", "transformers on PyTorch", "s", *times, at_most=1
    )
