"""Take the headline measures that are stale in this processor's record, and write the pages.

Run it with nothing else running. It can be stopped at any time, and loses only the measure in hand.
It fails if a measure could not be taken.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from importlib.metadata import version

import measures
import page
import sources
import summary
from harness import IS_MAC, ROOT, Json, Unavailable, bench, run, twin
from measures import HEADLINE, MEASURES, Measure
from record import Record


def versions() -> Json:
    found = {
        "rustc": run("rustc", "--version").split()[1],
        "mlx": version("mlx"),
        "mlx-lm": version("mlx-lm"),
    }
    if not IS_MAC:
        (found["llama.cpp"],) = re.findall(
            r"llama-cpp-python==\S+", (ROOT / "scripts/bench/peers/build_llama_cpp.sh").read_text()
        )
    if python := os.environ.get("TORCH_PYTHON"):
        for package in ("torch", "transformers", "sentence_transformers"):
            found[package] = run(python, "-c", f"import {package}; print({package}.__version__)").strip()
    return found


def committed_sources() -> str:
    if changes := sources.uncommitted():
        sys.exit(f"a record is of committed code; commit these first:\n{changes}")
    return sources.digest(" ".join(sources.PARTS))


def take(wanted: list[Measure], even_if_fresh: bool) -> dict[str, str]:
    """Returns the measures that could not be taken, each with the reason."""
    built, commit = committed_sources(), run("git", "rev-parse", "--short", "HEAD").strip()
    if subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT).returncode:
        sys.exit("the build failed")
    record, installed = Record.of(bench(twin("smollm2-135m"), 1, 1)["machine"]), versions()
    possible = measures.of_machine(record.machine, wanted)
    chosen = wanted if even_if_fresh else [one for one in possible if not record.is_fresh(one)]
    left = {}
    for number, measure in enumerate(chosen, 1):
        if committed_sources() != built:
            sys.exit("the sources have changed since the build; run scripts/benchmark again")
        print(f"== {measure.name} ({number} of {len(chosen)})", flush=True)
        started = time.monotonic()
        try:
            if measure not in possible:
                raise Unavailable("it is for another device")
            rows = list(measure.take())
        except Unavailable as reason:
            left[measure.name] = str(reason)
            print(f"not taken: {reason}", flush=True)
        except Exception:
            left[measure.name] = "it failed, as shown above"
            traceback.print_exc()
        else:
            record.save(measure, rows, commit, installed)
            print(*map(page.line, record.rows(measure.name)), sep="\n")
            print(f"it took {(time.monotonic() - started) / 60:.1f} minutes", flush=True)
    return left


def write_pages() -> None:
    records = Record.all()
    for record in records:
        page.write(record)
    summary.write(records)


def main() -> None:
    by_name = {one.name: one for one in MEASURES}
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--all", action="store_true", help="take every stale measure, which takes hours")
    choice.add_argument(
        "--only",
        nargs="+",
        choices=by_name,
        metavar="MEASURE",
        help=f"take these, even if they are fresh: {', '.join(by_name)}",
    )
    choice.add_argument("--pages", action="store_true", help="only write the pages from the records")
    options = parser.parse_args()
    if options.pages:
        return write_pages()
    wanted = (
        [by_name[name] for name in options.only] if options.only else MEASURES if options.all else HEADLINE
    )
    # So that a measure stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        left = take(wanted, even_if_fresh=bool(options.only))
    except KeyboardInterrupt:
        write_pages()
        print("stopped; scripts/benchmark goes on from here", file=sys.stderr)
        sys.exit(130)
    write_pages()
    if left:
        sys.exit("\n".join(["not taken:", *(f"  {name}: {reason}" for name, reason in left.items())]))


if __name__ == "__main__":
    main()
