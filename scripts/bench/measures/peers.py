"""mlxcel against llama.cpp and transformers."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness import (
    IS_MAC,
    MLXCEL,
    PEER_SCRIPTS,
    ROOT,
    SHAPES,
    Json,
    Row,
    alternate,
    bench,
    column,
    mlxcel,
    peer,
    run,
    torch_python,
    twin,
)
from llama_tools import llama_program

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def llama_bench(program: Path, gguf: Path) -> Json:
    """Each speed with and without flash attention, decoding after the prompt as ours does."""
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


def beside_gguf(
    name: str, measure: Callable[[Path], Json], targets: list[tuple[float, float]]
) -> Iterator[Row]:
    """`targets` are those of prefill and decode, for each shape."""
    for (shape, rounds), shape_targets in zip(
        [("llama-3.2-1b", 4), ("smollm2-135m", 8)], targets, strict=True
    ):
        model = twin(shape)
        ours, theirs = alternate(
            rounds,
            partial(bench, model, 512, 64, "--num-trials 1 --threads 2"),
            partial(measure, model.with_name("q4_0.gguf")),
        )
        for phase, target in zip(("prefill", "decode"), shape_targets, strict=True):
            key = f"{phase}_tps"
            by_setting = zip(*(result[key] for result in theirs), strict=True)
            yield Row(
                f"{phase.capitalize()}, {SHAPES[shape]}",
                f"{name} Q4_0",
                "tokens/s",
                column(ours, key),
                list(max(by_setting, key=statistics.median)),
                at_least=target,
                random_weights=True,
            )


def llama_cpp() -> Iterator[Row]:
    # Built now, so that the build does not fall between two runs that are compared.
    program = llama_program("llama-bench")
    return beside_gguf("llama.cpp", partial(llama_bench, program), [(1.2, 1.2), (1.0, 1.25)])


def ik_llama_cpp() -> Iterator[Row]:
    program = peer("IK_LLAMA_BENCH", "ik_llama.cpp's llama-bench")
    return beside_gguf("ik_llama.cpp", partial(ik_llama_bench, program), [(1.4, 1.1), (1.4, 1.0)])


def until_first_output(*command: object) -> Json:
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.communicate()
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return {"seconds": seconds}


def start() -> Iterator[Row]:
    model, program = twin("llama-3.2-1b"), llama_program("llama-bench")
    with tempfile.TemporaryDirectory() as folder:
        # `generate` needs a tokenizer, which the GGUF file lacks too, so it gets a tiny one.
        for file in [*model.iterdir(), ROOT / "tests/fixtures/checkpoints/llama/tokenizer.json"]:
            Path(folder, file.name).symlink_to(file)
        flags = "--threads 2 --prompt-ids 1,2,3,4,5,6,7,8 -n 1 --json"
        their_flags = "-t 2 -r 1 -p 8 -n 0 --no-warmup -o jsonl"
        ours, theirs = alternate(
            16,
            partial(until_first_output, MLXCEL, "generate", "-m", folder, *flags.split()),
            partial(until_first_output, program, "-m", model.with_name("q4_0.gguf"), *their_flags.split()),
        )
    times = column(ours, "seconds", 1e3), column(theirs, "seconds", 1e3)
    title = f"Time from a new process to its first token, {SHAPES['llama-3.2-1b']}"
    yield Row(title, "llama.cpp Q4_0", "ms", *times, at_most=1, random_weights=True)


def vision() -> Iterator[Row]:
    python, image = torch_python(), ROOT / "tests/fixtures/cat.png"

    def first_token() -> Json:
        answer = mlxcel("generate -n 1 --max-image-tiles 5", SMOLVLM, "--image", image, "-p", "What is this?")
        return {"seconds": len(answer["prompt_token_ids"]) / answer["prefill_tps"]}

    ours, theirs = alternate(
        6, first_token, lambda: json.loads(run(python, PEER_SCRIPTS / "with_transformers.py", SMOLVLM, image))
    )
    times = column(ours, "seconds"), column(theirs, "seconds")
    multiplies_bf16 = not IS_MAC and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    title = "Time to the first token, SmolVLM with 5 tiles"
    yield Row(title, "transformers on PyTorch", "s", *times, at_most=0.5 if multiplies_bf16 else 1)
