"""This code against the last release: its build, and its speed."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import SHAPES, WORK, Row, alternate, bench, column, run, twin

RELEASE = "796924d"
BINARY = WORK / f"mlxcel-{RELEASE}"


def build(commit: str, keep_as: Path | None = None) -> float:
    """The seconds that `cargo build --release` takes from nothing, once all is downloaded."""
    scratch = WORK / "cold-build"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    with tempfile.NamedTemporaryFile() as archive:
        run("git", "archive", "--output", archive.name, commit)
        run("tar", "-xf", archive.name, "-C", scratch)
    manifest, target = ["--locked", "--manifest-path", scratch / "Cargo.toml"], scratch / "target"
    command = ["cargo", "build", "--release", *manifest, "--target-dir", target]
    run("cargo", "fetch", *manifest)
    # Its build script downloads MLX and the wrapper's source, and keeps both outside target/.
    run(*command, "--package", "mlx-sys")
    shutil.rmtree(target)

    # A download now fails the build, and no compiler cache helps it.
    env = os.environ | {"CARGO_NET_OFFLINE": "true", "PIP_NO_INDEX": "1", "RUSTC_WRAPPER": ""}
    started = time.perf_counter()
    run(*command, env=env)
    seconds = time.perf_counter() - started
    if keep_as:
        (target / "release/mlxcel").replace(keep_as)
    shutil.rmtree(scratch)
    return seconds


def cold_build() -> Iterator[Row]:
    released, ours = build(RELEASE, keep_as=BINARY), build("HEAD")
    yield Row("A cold `cargo build --release`", f"release {RELEASE}", "s", [ours], [released], at_most=1.3)


def released_binary() -> Path:
    if program := os.environ.get("RELEASED_MLXCEL"):
        return Path(program)
    if not BINARY.exists():
        build(RELEASE, keep_as=BINARY)
    return BINARY


def speeds(of: str, prompt: int, generated: int, flags: str, target: float) -> Iterator[Row]:
    program = released_binary()
    for shape, rounds in [("llama-3.2-1b", 6), ("smollm2-135m", 12)]:
        measure = partial(bench, twin(shape), prompt, generated, f"--num-trials 1 {flags}")
        ours, released = alternate(rounds, measure, partial(measure, program=program))
        for phase in ("prefill", "decode"):
            rates = column(ours, f"{phase}_tps"), column(released, f"{phase}_tps")
            title = f"{phase.capitalize()}{of}, {SHAPES[shape]}"
            yield Row(title, f"release {RELEASE}", "tokens/s", *rates, at_least=target, random_weights=True)


def release() -> Iterator[Row]:
    yield from speeds("", 512, 64, "", 1)
    yield from speeds(" of 8 sequences", 64, 24, "--batch-size 8", 0.97)
