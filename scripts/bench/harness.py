"""What every measure needs: models, commands, and runs that take turns."""

import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "target/benchmark"
MLXCEL = ROOT / "target/release/mlxcel"
# Programs that run or build the other engines.
PEER_SCRIPTS = ROOT / "scripts/bench/peers"
IS_MAC = platform.system() == "Darwin"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
PAGE = ROOT / "tests/fixtures/page.txt"
FORMATS = {f"{bits}-bit": f"--q-bits {bits}" for bits in (2, 3, 4, 5, 6, 8)}
FORMATS |= {mode: f"--q-mode {mode}" for mode in ("mxfp4", "mxfp8", "nvfp4")}
SHAPES = {
    "smollm2-135m": "SmolLM2-135M shape",
    "llama-3.2-1b": "Llama 3.2 1B shape",
    "llama-3.1-8b": "Llama 3.1 8B shape",
    "qwen2.5-7b": "Qwen2.5 7B shape",
}

Json = dict[str, Any]


@dataclass
class Row:
    """One line of the table. Sample i of `ours` and of `baseline` ran next to each other."""

    title: str
    against: str
    unit: str
    ours: list[float]
    baseline: list[float]
    at_least: float | None = None
    at_most: float | None = None
    random_weights: bool = False
    ratio: float = field(init=False)

    def __post_init__(self) -> None:
        self.ratio = statistics.median(a / b for a, b in zip(self.ours, self.baseline, strict=True))


class Unavailable(Exception):
    """A measure cannot be taken here, and the record goes on lacking it."""


def peer(variable: str, what: str) -> str:
    if not os.environ.get(variable):
        raise Unavailable(f"{variable} must name {what}")
    return os.environ[variable]


def torch_python() -> str:
    return peer(
        "TORCH_PYTHON", "a Python with torch, torchvision, transformers, sentence-transformers and pillow"
    )


def run(*command: object, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT, env=env)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def peak_resident_bytes(process: subprocess.Popen[str]) -> int:
    """Waits for the process to end."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, process.args
    return usage.ru_maxrss * (1 if IS_MAC else 1024)


def mlxcel(
    words: str, model: object, *more: object, env: dict[str, str] | None = None, program: object = MLXCEL
) -> Json:
    return json.loads(run(program, *words.split(), "--json", "--model", model, *more, env=env))


def bench(
    model: object, prompt: int, generated: int, flags: str = "--num-trials 1", program: object = MLXCEL
) -> Json:
    words = f"bench --prompt-tokens {prompt} --generation-tokens {generated} {flags}"
    return mlxcel(words, model, program=program)


def in_turns(rounds: int, sides: Sequence[Callable[[], Json]]) -> list[list[Json]]:
    """Run the sides there and back, as ABBA, which cancels a steady drift in the machine's speed."""
    results: list[list[Json]] = [[] for _ in sides]
    order = list(range(len(sides)))
    for _ in range(rounds):
        for side in order:
            results[side].append(sides[side]())
        order.reverse()
    return results


def alternate(
    rounds: int, ours: Callable[[], Json], baseline: Callable[[], Json]
) -> tuple[list[Json], list[Json]]:
    first, second = in_turns(rounds, [ours, baseline])
    return first, second


def column(results: Iterable[Json], key: str, scale: float = 1) -> list[float]:
    return [result[key] * scale for result in results]


def twin(shape: str) -> Path:
    """A 4-bit checkpoint with random weights, beside a GGUF file of equal size."""
    folder = WORK / shape
    if not (folder / "ready").exists():
        run(sys.executable, "scripts/make_twins.py", shape, folder)
        (folder / "ready").touch()
    return folder / "mlx-4bit"


def pulled(name: str, program: object = MLXCEL) -> Path:
    return Path(run(program, "models", "pull", name).strip())


def converted(original: Path, name: str, form: str, program: object = MLXCEL) -> Path:
    folder = WORK / f"{name}-{form}"
    if not folder.exists():
        run(
            program,
            "convert",
            "--model",
            original,
            "--quantize",
            *FORMATS[form].split(),
            "--mlx-path",
            folder,
        )
    return folder


def smollm2(quantised: bool) -> Path:
    return converted(pulled(SMOLLM2), "smollm2", "4-bit") if quantised else pulled(SMOLLM2)
