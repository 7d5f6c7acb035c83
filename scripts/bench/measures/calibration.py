"""What calibration regains of a quantised model, and what it costs."""

import inspect
import math
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from harness import (
    MLXCEL,
    PAGE,
    PEER_SCRIPTS,
    ROOT,
    SMOLLM2,
    SMOLLM2_360M,
    WORK,
    Json,
    Row,
    mlxcel,
    peak_resident_bytes,
    pulled,
    run,
)
from llama_tools import gguf_of_floats, llama_program

Q4_0 = "llama.cpp Q4_0 with an importance matrix"
SCORED_TOPICS = ["exceptions", "naming", "objects"]


def scored_text() -> str:
    """A story, Python's language reference, a licence and code: none of it the model's own."""
    reference = [topics[name][:2500] for name in SCORED_TOPICS]
    licence = (ROOT / "LICENSE").read_text()[3000:7000]
    return "\n\n".join(
        [PAGE.read_text(), *reference, licence, inspect.getsource(textwrap.TextWrapper)[-6000:]]
    )


def importance_text() -> str:
    """Other parts of the same reference and library, which favours llama.cpp."""
    reference = [text[:600] for name, text in sorted(topics.items()) if name not in SCORED_TOPICS]
    return "\n\n".join([*reference, inspect.getsource(tempfile)[:12000]])


def score(model: Path, original: Path) -> Json:
    with tempfile.NamedTemporaryFile("w") as text:
        print(scored_text(), file=text, flush=True)
        return mlxcel("perplexity --sequence-length 512", model, text.name, "--reference", original)


@dataclass
class Conversion:
    score: Json
    bits: float
    seconds: float
    peak_bytes: int


@cache
def convert(original: Path, flags: str) -> Conversion:
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        model, started = Path(scratch, "model"), time.perf_counter()
        command = [MLXCEL, "convert", "-q", *flags.split(), "--model", original, "--mlx-path", model]
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, text=True)
        peak_bytes, seconds = peak_resident_bytes(process), time.perf_counter() - started
        bits = mlxcel("inspect", model)["bits_per_weight"]
        return Conversion(score(model, original), bits, seconds, peak_bytes)


def q4_0_with_importance(original: Path) -> Json:
    """Its values are scored by mlxcel, so that both sides have the same tokens and the same arithmetic."""
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        scratch = Path(name)
        floats, text, matrix = (
            gguf_of_floats(original, scratch),
            scratch / "text",
            scratch / "importance.gguf",
        )
        text.write_text(importance_text())
        run(
            llama_program("llama-imatrix"),
            "-m",
            floats,
            "-f",
            text,
            "-o",
            matrix,
            "--process-output",
            "--no-ppl",
        )
        # Without --pure the head would have 6 or 8 bits, and the file would be larger than ours.
        run(
            llama_program("llama-quantize"), "--pure", "--imatrix", matrix, floats, scratch / "q.gguf", "Q4_0"
        )
        shutil.copytree(original, scratch / "model", ignore=shutil.ignore_patterns("*.safetensors*", "onnx"))
        run(sys.executable, PEER_SCRIPTS / "from_gguf.py", scratch / "q.gguf", original, scratch / "model")
        return score(scratch / "model", original)


def divergence_row(title: str, against: str, ours: Json, theirs: Json, at_most: float | None = None) -> Row:
    divergences = [ours["kl_divergence"]], [theirs["kl_divergence"]]
    return Row(f"KL divergence, {title}", against, "", *divergences, at_most=at_most)


def quality(name: str, source: str, regained: float) -> Iterator[Row]:
    """`regained` is the share of the lost log-perplexity that calibration is to win back."""
    original, title = pulled(source), f"{name} in 4 bits, calibrated"
    plain, ours = convert(original, "").score, convert(original, "--calibrate").score
    lost, left = (math.log(one["perplexity"] / one["reference_perplexity"]) for one in (plain, ours))
    yield Row(
        f"Log-perplexity regained, {title}", "lost by plain rounding", "", [lost - left], [lost], regained
    )
    yield divergence_row(title, "plain rounding", ours, plain, 0.4)
    theirs = q4_0_with_importance(original)
    yield divergence_row(title, Q4_0, ours, theirs, 1)
    if source == SMOLLM2:
        yield divergence_row(f"{name} in 4 bits, not calibrated", Q4_0, plain, theirs)


def calibration() -> Iterator[Row]:
    return quality("SmolLM2-135M", SMOLLM2, 0.6)


def larger_calibrations() -> Iterator[Row]:
    yield from quality("SmolLM2-360M", SMOLLM2_360M, 0.5)
    yield from quality("granite-4.0-350m", "ibm-granite/granite-4.0-350m", 0.5)
    yield from quality("granite-3.1-1b-a400m", "ibm-granite/granite-3.1-1b-a400m-instruct", 0.5)


def calibration_cost() -> Iterator[Row]:
    minutes = convert(pulled(SMOLLM2_360M), "--calibrate").seconds / 60
    yield Row("Time to calibrate SmolLM2-360M", "the limit", "minutes", [minutes], [5], at_most=1)
    original = pulled("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    ours, limit = convert(original, "--calibrate"), mlxcel("inspect", original)["weight_bytes"] / 1e6 + 2000
    yield Row("Time to calibrate SmolLM2-1.7B", "SmolLM2-360M", "minutes", [ours.seconds / 60], [minutes])
    peak = ours.peak_bytes / 1e6
    yield Row("Resident memory, calibrating SmolLM2-1.7B", "weights + 2 GB", "MB", [peak], [limit], at_most=1)
    yield divergence_row(
        "SmolLM2-1.7B in 4 bits, calibrated", "plain rounding", ours.score, convert(original, "").score, 0.4
    )


def sizes() -> Iterator[Row]:
    """Each setting with calibration, against plain rounding to the same size."""
    original = pulled(SMOLLM2)
    for flags in [
        "--q-bits 3",
        "",
        "--target-bpw 4.5",
        "--quant-predicate mixed_4_6",
        "--q-bits 5",
        "--q-bits 6",
        "--q-bits 8",
    ]:
        ours = convert(original, f"--calibrate {flags}".strip())
        plain = convert(original, "" if "target" in flags else flags)
        title = f"SmolLM2-135M, `{flags or '--q-bits 4'}`, {ours.bits:.2f} bits a weight"
        yield divergence_row(title, "plain rounding", ours.score, plain.score, 1)
