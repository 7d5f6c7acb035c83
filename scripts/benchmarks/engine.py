"""mlxcel against itself: each of its economies, on and off."""

import json
from collections.abc import Iterator

from harness import (
    ROOT,
    SHAPES,
    SMOLLM2,
    Json,
    Row,
    alternate,
    bench,
    column,
    mlxcel,
    run,
    smollm2,
    twin,
)

PAGE = ROOT / "tests/fixtures/page.txt"


def last_row() -> Iterator[Row]:
    for shape, tokens, trials, target in [
        ("llama-3.1-8b", 512, 8, 1.071),
        ("qwen2.5-7b", 512, 8, 1.078),
        ("llama-3.2-1b", 512, 12, 1.25),
        ("llama-3.2-1b", 2048, 4, None),
    ]:
        runs = bench(twin(shape), tokens, 1, f"--num-trials {trials} --compare-full-logits")["runs"]
        full = [trial["full_logits"] for trial in runs]
        title = f"{SHAPES[shape]}, {tokens} tokens"
        speeds = column(runs, "prefill_tps"), column(full, "prefill_tps")
        yield Row(
            f"Prefill, {title}", "full logits", "tokens/s", *speeds, at_least=target, random_weights=True
        )
        if shape == "llama-3.2-1b":
            ours, baseline = (column(side, "peak_memory_bytes", 1e-6) for side in (runs, full))
            limit = 1 - 100 / min(baseline) if target else None
            yield Row(
                f"Peak memory, {title}",
                "full logits",
                "MB",
                ours,
                baseline,
                at_most=limit,
                random_weights=True,
            )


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


def perplexity() -> Iterator[Row]:
    def score(flags: str) -> list[float]:
        return [mlxcel(f"perplexity {flags}", smollm2(quantised=True), PAGE)["perplexity"]]

    exact = score("--dtype f32")
    yield Row("Perplexity, SmolLM2 in 4 bits, `--dtype auto`", "`f32`", "", score(""), exact, at_most=1.01)
    for bits in (8, 4):
        yield Row(
            f"The same, `--dtype f32 --kv-bits {bits}`",
            "`f32`",
            "",
            score(f"--dtype f32 --kv-bits {bits}"),
            exact,
        )


def lookup() -> Iterator[Row]:
    passage = " ".join(PAGE.read_text().split()[:130])
    edited = passage.replace(" and ", " & ")
    prompt = f"Original:\n{passage}\n\nThe same, with & for and:\n{' '.join(edited.split()[:20])}"

    def generate(flags: str) -> Json:
        return mlxcel(f"generate -n 128 --ignore-chat-template {flags}", SMOLLM2, "-p", prompt)

    fast, plain = alternate(6, lambda: generate("--prompt-lookup"), lambda: generate(""))
    speeds = column(fast, "decode_tps"), column(plain, "decode_tps")
    yield Row(
        "Decode with `--prompt-lookup`, SmolLM2 editing a passage",
        "plain decoding",
        "tokens/s",
        *speeds,
        at_least=1.5,
    )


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
        at_least=1.5,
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
    for task, counts in results["weights"]["multiplied"].items():
        ours, baseline = ([counts[side] / results[task]["seconds"][side] / 1e9] for side in (0, 1))
        title = f"Weights multiplied in {task.split()[1]}, Qwen3.5 0.8B shape"
        yield Row(title, "Llama 3.2 1B shape", "billion/s", ours, baseline, at_least=0.7, random_weights=True)


def criterion() -> Iterator[Row]:
    results = cargo_bench("experts", "diffusion")
    loop = "a wait at each position"
    for task, key, title, against, at_most in [
        ("experts", "seconds", "Decode step, 2 of 64 experts", "2 of 8", 1.3),
        ("boost 2048 1024", "seconds", "End-of-thinking boost, 2048 tokens, vocabulary 1,024", loop, 1 / 50),
        ("boost 4096 1024", "seconds", "End-of-thinking boost, 4096 tokens, vocabulary 1,024", loop, 1 / 50),
        (
            "boost 4096 155136",
            "seconds",
            "End-of-thinking boost, 4096 tokens, vocabulary 155,136",
            loop,
            None,
        ),
        ("step", "seconds", "Diffusion step, vocabulary 155,136", "full logits", None),
        ("step", "peak_bytes", "Peak memory of that step", "full logits", None),
    ]:
        unit, scale = ("ms", 1e3) if key == "seconds" else ("MB", 1e-6)
        ours, baseline = ([value * scale] for value in results[task][key])
        yield Row(
            title, against, unit, ours, baseline, at_most=at_most, random_weights=not task.startswith("boost")
        )
