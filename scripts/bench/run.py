"""Take the measures that this machine's record lacks for this code, and write the pages from the records.

Run it with nothing else running. It can be stopped at any time, and loses only the measure in hand.
It fails if the record is not whole afterwards, or with --only if one of those was not taken.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import traceback
from importlib.metadata import version

import headline
import measures
import page
from harness import IS_MAC, ROOT, Json, Unavailable, bench, run, twin
from record import Record, code, uncommitted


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


def check_sources(digest: str) -> None:
    if changes := uncommitted():
        sys.exit(f"a record is of committed code; commit these first:\n{changes}")
    if code() != digest:
        sys.exit("the sources have changed since the build; run scripts/benchmark again")


def measure(only: list[str] | None) -> dict[str, str]:
    """Returns the measures that could not be taken, each with the reason."""
    source = {"code": code(), "commit": run("git", "rev-parse", "--short", "HEAD").strip()}
    check_sources(source["code"])
    if subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT).returncode:
        sys.exit("the build failed")
    record = Record.of(bench(twin("smollm2-135m"), 1, 1)["machine"])
    record.versions |= versions()
    known = measures.of_machine(record.machine)
    chosen = only or [name for name in known if not record.has(name, source["code"])]
    left = {}
    for number, name in enumerate(chosen, 1):
        check_sources(source["code"])
        print(f"== {name} ({number} of {len(chosen)})", flush=True)
        try:
            if name not in known:
                raise Unavailable("it is for another device")
            rows = list(known[name]())
        except Unavailable as reason:
            left[name] = str(reason)
            print(f"not taken: {reason}", flush=True)
        except Exception:
            left[name] = "it failed, as shown above"
            traceback.print_exc()
        else:
            record.save(name, rows, source)
            print(*map(page.line, record.measures[name]), sep="\n", flush=True)
    return left


def write_pages() -> None:
    page.write()
    headline.write()


def main() -> None:
    names = [one.__name__ for one in measures.MEASURES]
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--only",
        nargs="+",
        choices=names,
        metavar="MEASURE",
        help=f"take these, even if the record has them: {', '.join(names)}",
    )
    choice.add_argument("--pages", action="store_true", help="only write the pages from the records")
    options = parser.parse_args()
    if options.pages:
        return write_pages()
    # So that a measure stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        left = measure(options.only)
    except KeyboardInterrupt:
        write_pages()
        print("stopped; scripts/benchmark goes on from here", file=sys.stderr)
        sys.exit(130)
    write_pages()
    if left:
        sys.exit("\n".join(["not taken:", *(f"  {name}: {reason}" for name, reason in left.items())]))


if __name__ == "__main__":
    main()
