"""mlxcel against itself: each optimisation, on and off."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from harness import (
    MLXCEL,
    PAGE,
    SHAPES,
    SMOLLM2_360M,
    WORK,
    Json,
    Row,
    alternate,
    bench,
    column,
    converted,
    mlxcel,
    peak_resident_bytes,
    pulled,
    run,
    smollm2,
    twin,
)


def last_row(shape: str, pairs: int, target: float) -> Iterator[Row]:
    runs = bench(twin(shape), 512, 1, f"--num-trials {pairs} --compare-full-logits")["runs"]
    full = [trial["full_logits"] for trial in runs]
    title = f"{SHAPES[shape]}, 512 tokens"
    speeds = column(runs, "prefill_tps"), column(full, "prefill_tps")
    yield Row(f"Prefill, {title}", "full logits", "tokens/s", *speeds, at_least=target, random_weights=True)
    if shape == "llama-3.2-1b":
        ours, baseline = (column(side, "peak_memory_bytes", 1e-6) for side in (runs, full))
        limit = 1 - 100 / min(baseline)
        yield Row(
            f"Peak memory, {title}", "full logits", "MB", ours, baseline, at_most=limit, random_weights=True
        )


def last_row_8b() -> Iterator[Row]:
    return last_row("llama-3.1-8b", 6, 1.071)


def last_row_7b() -> Iterator[Row]:
    return last_row("qwen2.5-7b", 6, 1.078)


def last_row_1b() -> Iterator[Row]:
    return last_row("llama-3.2-1b", 12, 1.25)


def memory() -> Iterator[Row]:
    model = twin("llama-3.2-1b")
    sizes = mlxcel("inspect", model)
    for tokens in (512, 5120):
        resident = bench(model, tokens, 16)["peak_rss_bytes"] / 1e6
        allowed = (sizes["weight_bytes"] + (tokens + 16) * sizes["cache_bytes_per_token"]) / 1e6 + 300
        title = f"Resident memory, Llama 3.2 1B shape, {tokens} tokens"
        yield Row(
            title, "weights + cache + 300 MB", "MB", [resident], [allowed], at_most=1, random_weights=True
        )


def memory_limit() -> Iterator[Row]:
    """Far more samples at once than the limit has room for."""
    flags = "generate --batch - --memory-limit 200MB -n 16 --ignore-eos --temp 1".split()
    command = [str(MLXCEL), *flags, "--model", str(smollm2(quantised=True))]
    with tempfile.TemporaryFile("w+") as lines:
        for line in range(40):
            print(json.dumps({"prompt": PAGE.read_text()[line:][:400], "n": 8}), file=lines)
        lines.seek(0)
        process = subprocess.Popen(command, stdin=lines, stdout=subprocess.DEVNULL, text=True)
        resident = peak_resident_bytes(process) / 1e6
    title = "Resident memory of 320 samples under `--memory-limit 200MB`, SmolLM2 in 4 bits"
    yield Row(title, "the limit + 200 MB", "MB", [resident], [400], at_most=1)


def perplexity() -> Iterator[Row]:
    def score(flags: str) -> list[float]:
        return [mlxcel(f"perplexity {flags}", smollm2(quantised=True), PAGE)["perplexity"]]

    exact = score("--dtype f32")
    title = "Perplexity, SmolLM2 in 4 bits, `--dtype auto`"
    yield Row(title, "`f32`", "", score("--dtype auto"), exact, at_least=0.99, at_most=1.01)
    for bits in (8, 4):
        yield Row(
            f"Perplexity, SmolLM2 in 4 bits, `--dtype f32 --kv-bits {bits}`",
            "`f32`",
            "",
            score(f"--dtype f32 --kv-bits {bits}"),
            exact,
        )


def rejected_drafts() -> Iterator[Row]:
    model, draft = converted(pulled(SMOLLM2_360M), "smollm2-360m", "4-bit"), WORK / "useless-draft"
    shutil.copytree(twin("smollm2-135m"), draft, dirs_exist_ok=True)
    shutil.copy(model / "tokenizer.json", draft)

    def generate(*flags: object) -> Json:
        words = "generate -n 256 --ignore-eos --temp 1.2 --seed 1"
        return mlxcel(words, model, "-p", "Write a long story about a lighthouse.", *flags)

    for title, flags in [
        ("a random 135M draft", ["--draft-model", str(draft)]),
        ("`--prompt-lookup`", ["--prompt-lookup"]),
    ]:
        speculating, plain = alternate(6, partial(generate, *flags), partial(generate, "--no-speculation"))
        speeds = column(speculating, "decode_tps"), column(plain, "decode_tps")
        yield Row(f"Decode of a story with {title}", "plain decoding", "tokens/s", *speeds, at_least=0.95)


def bandwidth() -> Iterator[Row]:
    shares = [np.ones(64 << 20, np.uint32) for _ in range(2)]

    def plain_read() -> Json:
        with ThreadPoolExecutor(len(shares)) as threads:
            started = time.perf_counter()
            list(threads.map(lambda share: [share.max() for _ in range(40)], shares))
            return {"bytes": 40 * sum(share.nbytes for share in shares) / (time.perf_counter() - started)}

    for shape, tokens, target in [("llama-3.2-1b", 512, 0.9), ("smollm2-135m", 4096, 0.7)]:
        sizes = mlxcel("inspect", twin(shape))
        step = sizes["weight_bytes"] + (tokens + 32) * sizes["cache_bytes_per_token"]
        decode = partial(bench, twin(shape), tokens, 64, "--num-trials 1 --threads 2")
        ours, plain = alternate(8, decode, plain_read)
        rates = column(ours, "decode_tps", step / 1e9), column(plain, "bytes", 1e-9)
        title = f"Weights and cache read in decode, {SHAPES[shape]}, {tokens} tokens"
        yield Row(title, "a plain read", "GB/s", *rates, at_least=target, random_weights=True)


def batch() -> Iterator[Row]:
    model = twin("llama-3.2-1b")
    eight, one = alternate(
        4, lambda: bench(model, 64, 24, "--num-trials 1 --batch-size 8"), lambda: bench(model, 64, 24)
    )
    speeds = column(eight, "decode_tps"), column(one, "decode_tps")
    yield Row(
        "Decode of 8 sequences, Llama 3.2 1B shape",
        "1 sequence",
        "tokens/s",
        *speeds,
        at_least=3,
        random_weights=True,
    )


def cargo_bench(*names: str) -> Json:
    """The lines of JSON that these criterion benchmarks print, by task."""
    output = run("cargo", "bench", *(word for name in names for word in ("--bench", name)))
    results = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    return {result["task"]: result for result in results}


def families() -> Iterator[Row]:
    results = cargo_bench("families")
    ours, baseline = ([512 / seconds] for seconds in results["gemma4 prefill"]["seconds"])
    title = "Prefill, Gemma 4 E2B shape, 512 tokens"
    yield Row(title, "full logits", "tokens/s", ours, baseline, at_least=3, random_weights=True)


def layers() -> Iterator[Row]:
    for shape, rates in cargo_bench("layers").items():
        for phase in ("prefill", "decode"):
            title, (ours, baseline) = f"Weights multiplied in {phase}, {shape} shape", rates[phase]
            yield Row(
                title, "Llama 3.2 1B shape", "billion/s", ours, baseline, at_least=0.7, random_weights=True
            )


def criterion() -> Iterator[Row]:
    results = cargo_bench("experts", "drafting", "diffusion")
    loop = "a wait at each position"
    for task, key, title, against, at_most in [
        ("experts", "seconds", "Decode step, 2 of 64 experts", "2 of 8", 1.3),
        ("drafting", "seconds", "Host time of 20 steps that draft, at 100,000 tokens", "at 1,000", 2),
        ("boost 4096 1024", "seconds", "End-of-thinking boost, 4096 tokens, vocabulary 1,024", loop, 1 / 50),
        ("step", "seconds", "Diffusion step, vocabulary 155,136", "full logits", 1),
        ("step", "peak_bytes", "Peak memory of that step", "full logits", 1),
    ]:
        unit, scale = ("ms", 1e3) if key == "seconds" else ("MB", 1e-6)
        ours, baseline = ([value * scale] for value in results[task][key])
        yield Row(
            title, against, unit, ours, baseline, at_most=at_most, random_weights=not task.startswith("boost")
        )
