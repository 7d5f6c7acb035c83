"""Models that are larger than their memory, and read weights from the disk."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness import (
    IS_MAC,
    MLXCEL,
    PAGE,
    SMOLLM2,
    WORK,
    Json,
    Row,
    alternate,
    bench,
    column,
    converted,
    in_turns,
    mlxcel,
    peak_resident_bytes,
    peer,
    pulled,
    run,
    twin,
)
from llama_tools import llama_program

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MIXTURE = "Qwen3-30B-A3B shape in 12 layers"
CONTEXT = "--context-length 1024"
GEMMA = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "vocab_size": 262_144,
    "num_hidden_layers": 35,
    "num_kv_shared_layers": 20,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "use_double_wide_mlp": True,
    "tie_word_embeddings": True,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
}


def bytes_read_by(process: int) -> int:
    """Waits for the process to end, and leaves it to be reaped."""
    os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
    return int(Path(f"/proc/{process}/io").read_text().split()[1])


def measured(*command: object, cgroup: Path | None = None) -> Json:
    """What the command prints, with its memory and the bytes that it read."""
    if cgroup:
        command = ("sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs", *command)
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, text=True)
        read_bytes = 0 if IS_MAC else bytes_read_by(process.pid)
        figures = {"resident_bytes": peak_resident_bytes(process), "read_bytes": read_bytes}
        output.seek(0)
        printed = json.load(output)
    return (printed[0] if isinstance(printed, list) else printed) | figures


def generate(model: Path, flags: str, limit: int | None, *more: object, cgroup: Path | None = None) -> Json:
    words = f"generate --json --ignore-eos --no-speculation {CONTEXT} {flags}".split()
    limited = ["--memory-limit", limit] if limit else []
    return measured(MLXCEL, *words, *limited, "--model", model, *more, cgroup=cgroup)


def half_of_the_experts() -> Iterator[Row]:
    model = converted(pulled(GRANITE), "granite-moe", "8-bit")
    size, config = mlxcel(f"inspect {CONTEXT}", model), json.loads((model / "config.json").read_text())
    experts = 3 * config["num_local_experts"] * config["hidden_size"] * config["intermediate_size"]
    half = int(experts * config["num_hidden_layers"] * 8.5 / 8 / 2)
    limit = size["weight_bytes"] - half + size["cache_bytes_at_full_context"]
    prompt = " ".join(PAGE.read_text().split()[:350]) + "\n\nExplain this to a child, at length."
    ours, whole = alternate(
        4, *(partial(generate, model, "-n 256", one, "-p", prompt) for one in (limit, None))
    )
    title = "Granite 3.1 1B-A400M in 8 bits, half of its experts in memory"
    for name, key, target in [("Decode", "decode_tps", 0.6), ("Prefill", "prefill_tps", 0.8)]:
        yield Row(
            f"{name}, {title}", "all", "tokens/s", column(ours, key), column(whole, key), at_least=target
        )
    misses = column(ours, "expert_misses")
    uses = [one["expert_hits"] + one["expert_misses"] for one in ours]
    yield Row(f"Experts waited for, {title}", "all uses", "", misses, uses, at_most=0.1)
    resident, allowed = column(ours, "resident_bytes", 1e-6), [limit / 1e6 + 200] * len(ours)
    yield Row(f"Resident memory, {title}", "the limit + 200 MB", "MB", resident, allowed, at_most=1)


def mixture() -> tuple[Path, int]:
    """The checkpoint, and a quarter of its size."""
    model = twin("qwen3-30b-a3b")
    shutil.copyfile(pulled(SMOLLM2) / "tokenizer.json", model / "tokenizer.json")
    return model, mlxcel("inspect", model)["weight_bytes"] // 4


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def random_tokens(
    model: Path, prompt: int, generated: int, limit: int | None, cgroup: Path | None = None
) -> Json:
    """Both the prompt and the answer are random, so that a token's experts say nothing of the next one's."""
    ids = ",".join(map(str, random.Random(0).sample(range(1000, 40_000), prompt)))
    return generate(model, f"--prompt-ids {ids} -n {generated} --temp 1000 --seed 1", limit, cgroup=cgroup)


def read_alone(path: Path, count: int) -> Json:
    """Reads `count` bytes of a file that begins cold, on eight threads, a megabyte at a time from anywhere."""
    drop_from_page_cache(path)
    pieces = range(0, path.stat().st_size, 1 << 20)
    starts = random.Random(0).choices(pieces, k=count >> 20)
    with path.open("rb") as file, ThreadPoolExecutor(8) as threads:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        started = time.perf_counter()
        sum(threads.map(lambda start: len(os.pread(file.fileno(), 1 << 20, start)), starts))
    return {"seconds": time.perf_counter() - started}


def cold_experts() -> Iterator[Row]:
    model, limit = mixture()
    file, prompt, generated = model / "model.safetensors", 512, 64
    read_bytes = []

    def cold() -> Json:
        drop_from_page_cache(file)
        result = random_tokens(model, prompt, generated, limit)
        read_bytes.append(result["read_bytes"])
        return result

    def computing(result: Json) -> float:
        return prompt / result["prefill_tps"] + (generated - 1) / result["decode_tps"]

    whole = partial(random_tokens, model, prompt, generated, None)
    ours, reading, resident = in_turns(4, [cold, lambda: read_alone(file, read_bytes[-1]), whole])
    larger = [max(read["seconds"], computing(one)) for read, one in zip(reading, resident, strict=True)]
    title = f"{prompt} tokens and {generated} more from a cold disk, {MIXTURE}, in a quarter of its size"
    against = "the longer of computing and reading alone"
    yield Row(title, against, "s", list(map(computing, ours)), larger, at_most=1.3, random_weights=True)


@contextmanager
def cgroup_of(limit: int) -> Iterator[Path]:
    """A group whose processes have `limit` bytes, with their page cache."""
    parent = peer(
        "MEMORY_CGROUP", "a cgroup's folder in which this user may make a group with a memory limit"
    )
    group = Path(tempfile.mkdtemp(dir=parent))
    try:
        (setting,) = (
            path for name in ("memory.max", "memory.limit_in_bytes") if (path := group / name).exists()
        )
        setting.write_text(str(limit))
        yield group
    finally:
        group.rmdir()


def mapped_experts() -> Iterator[Row]:
    model, limit = mixture()
    gguf = model.with_name("q4_0.gguf")

    def ours(prompt: int, generated: int, key: str, cgroup: Path) -> Json:
        drop_from_page_cache(model / "model.safetensors")
        return {"speed": random_tokens(model, prompt, generated, limit, cgroup)[key]}

    def theirs(prompt: int, generated: int, cgroup: Path) -> Json:
        drop_from_page_cache(gguf)
        # Repacked weights are a copy, which would not fit.
        flags = (
            f"-t 2 -r 1 -o json --no-warmup --load-mode mmap --repack 0 -p {prompt} -n {generated}".split()
        )
        return {"speed": measured(llama_program("llama-bench"), "-m", gguf, *flags, cgroup=cgroup)["avg_ts"]}

    with cgroup_of(limit + 300_000_000) as cgroup:
        for name, sides in [
            ("Prefill", (partial(ours, 512, 1, "prefill_tps", cgroup), partial(theirs, 512, 0, cgroup))),
            ("Decode", (partial(ours, 1, 65, "decode_tps", cgroup), partial(theirs, 0, 64, cgroup))),
        ]:
            speeds = [column(side, "speed") for side in alternate(4, *sides)]
            title = f"{name}, {MIXTURE}, in a quarter of its size and 300 MB with the page cache"
            yield Row(
                title, "llama.cpp, mapped", "tokens/s", speeds[0], speeds[1], at_least=2, random_weights=True
            )


def table_on_disk() -> Iterator[Row]:
    model = WORK / "gemma-4-e2b"
    if not (model / "ready").exists():
        model.mkdir(parents=True, exist_ok=True)
        (model / "config.json").write_text(json.dumps(GEMMA))
        run(sys.executable, "scripts/bench/random_checkpoint.py", model)
        (model / "ready").touch()
    limit = mlxcel("inspect", model)["weight_bytes"]
    sides = (
        partial(bench, model, 512, 64, f"--num-trials 1 {flag}") for flag in (f"--memory-limit {limit}", "")
    )
    ours, whole = alternate(6, *sides)
    title, against = "Gemma 4 E2B shape with its table on the disk", "all in memory"
    for name, key in [("Prefill", "prefill_tps"), ("Decode", "decode_tps")]:
        speeds = column(ours, key), column(whole, key)
        yield Row(f"{name}, {title}", against, "tokens/s", *speeds, at_least=0.95, random_weights=True)
    sizes = column(ours, "peak_rss_bytes", 1e-6), column(whole, "peak_rss_bytes", 1e-6)
    yield Row(f"Resident memory, {title}", against, "MB", *sizes, at_most=0.6, random_weights=True)
