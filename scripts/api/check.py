#!/usr/bin/env python3
"""Fail if a public item of the last release has gone or changed.

check.py            compares today's API with the listings in tests/release/api
check.py --record   makes today's API and examples those of the release
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from listing import Listing

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / "tests/release"
RUSTDOC_FLAGS = ["-Zunstable-options", "--output-format=json", "--document-hidden-items"]


def todays_listings() -> dict[str, list[str]]:
    """The lines of each library crate that has any."""
    with tempfile.TemporaryDirectory() as scratch:
        # JSON is an unstable output. Build scripts watch RUSTC_BOOTSTRAP, so cargo must not see it.
        rustdoc = Path(scratch, "rustdoc")
        rustdoc.write_text('#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n')
        rustdoc.chmod(0o755)
        # A flag that differs each time keeps cargo from taking an earlier run's files as fresh.
        flags = [*RUSTDOC_FLAGS, f"--crate-version={Path(scratch).name}"]
        environment = os.environ | {"RUSTDOC": str(rustdoc), "RUSTDOCFLAGS": " ".join(flags)}
        subprocess.run(["cargo", "doc", "--release", "--no-deps"], cwd=ROOT, env=environment, check=True)

    metadata = json.loads(
        subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=ROOT)
    )
    targets = (target for package in metadata["packages"] for target in package["targets"])
    listings = {}
    for name in (target["name"] for target in targets if "lib" in target["kind"]):
        crate = json.loads(Path(metadata["target_directory"], "doc", f"{name}.json").read_text())
        if lines := Listing(crate).lines():
            listings[name] = lines
    return listings


def complaints(promised: list[str], today: list[str]) -> list[str]:
    """Each promised line that is missing, and after it what is new under the same path."""
    added = sorted(set(today) - set(promised))
    found = []
    for line in sorted(set(promised) - set(today)):
        path = line.partition(": ")[0]
        found += [f"- {line}", *(f"+ {new}" for new in added if new.startswith(f"{path}: "))]
    return found


def check(listings: dict[str, list[str]]) -> None:
    files = sorted((RELEASE / "api").glob("*.txt"))
    if not files:
        sys.exit(f"{RELEASE / 'api'} has no listings")
    found = []
    for file in files:
        found += complaints(file.read_text().splitlines(), listings.get(file.stem, []))
    if found:
        sys.exit("\n".join(["These parts of the release's API have gone or changed:", *found]))
    print("The release's API is intact.")


def record(listings: dict[str, list[str]]) -> None:
    shutil.rmtree(RELEASE, ignore_errors=True)
    (RELEASE / "api").mkdir(parents=True)
    for name, lines in listings.items():
        (RELEASE / "api" / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    examples = shutil.copytree(ROOT / "crates/mlxcel/examples", RELEASE / "examples")
    modules = "".join(f"mod {file.stem};\n" for file in sorted(examples.glob("*.rs")))
    (examples / "mod.rs").write_text(
        f"//! The last release's examples, which must compile as they are.\n\n"
        f"#![allow(dead_code, deprecated, clippy::all)]\n\n{modules}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--record", action="store_true", help="at a release, after a check has passed")
    (record if parser.parse_args().record else check)(todays_listings())
