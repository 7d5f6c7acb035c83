"""Measure this machine, and write its record, the table and the chart to benchmark_results/."""

import argparse
import dataclasses
import datetime
import json
import os
import re
from importlib.metadata import version

import adapters
import agents
import engine
import formats
import page
import peers
import retrieval
import rollouts
import serving
from harness import IS_MAC, ROOT, Json, bench, run, twin

MEASURES = [
    engine.last_row,
    engine.release,
    peers.llama_cpp,
    peers.mlx_lm,
    peers.graph,
    peers.vision,
    retrieval.embeddings,
    engine.bandwidth,
    formats.formats,
    formats.rounding,
    engine.memory,
    engine.perplexity,
    engine.lookup,
    engine.useless_guesses,
    engine.batch,
    serving.prefix,
    serving.soak,
    agents.conversation,
    agents.restart,
    adapters.adapter_swap,
    adapters.adapter_decode,
    rollouts.rollouts,
    engine.families,
    engine.criterion,
]


def versions() -> Json:
    found = {
        "rustc": run("rustc", "--version").split()[1],
        "mlx": version("mlx"),
        "mlx-lm": version("mlx-lm"),
    }
    if not IS_MAC:
        (found["llama.cpp"],) = re.findall(
            r"llama-cpp-python==\S+", (ROOT / "scripts/build_llama_bench.sh").read_text()
        )
    if python := os.environ.get("TORCH_PYTHON"):
        for package in ("torch", "transformers", "sentence_transformers"):
            found[package] = run(python, "-c", f"import {package}; print({package}.__version__)").strip()
    return found


def main() -> None:
    names = [measure.__name__ for measure in MEASURES]
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="*",
        choices=names,
        default=names,
        help="measure these, and keep the rest of the record",
    )
    chosen = parser.parse_args().only

    machine = bench(twin("smollm2-135m"), 1, 1)["machine"]
    # Virtual machines give one name to several generations of a processor.
    words = re.findall(r"\w+", re.sub(r"\(\w+\)", "", f"{machine['cpu']} {machine['kernels']}"))
    path = page.RESULTS / f"{'-'.join(words).lower()}.json"
    measures = json.loads(path.read_text())["measures"] if path.exists() else {}
    record = {
        "command": "scripts/benchmark",
        "date": str(datetime.date.today()),
        "machine": machine,
        "versions": versions(),
    }
    for measure in (measure for measure in MEASURES if measure.__name__ in chosen):
        rows = measures[measure.__name__] = [dataclasses.asdict(row) for row in measure()]
        print(*map(page.line, rows), sep="\n", flush=True)
        record["measures"] = {name: measures[name] for name in names if name in measures}
        path.write_text(json.dumps(record, indent=1) + "\n")
    page.write()


if __name__ == "__main__":
    main()
