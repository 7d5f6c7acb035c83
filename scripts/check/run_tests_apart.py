"""Run each of cargo's tests in a process of its own, so that a crash or a hang costs one result.

run_tests_apart.py [ARGUMENTS THAT CHOOSE TESTS, as after `cargo test --`]

It runs on macOS's own Python, which is 3.9.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIMIT_SECONDS = 1200
# A test's program, the folder that cargo would run it in, and its name.
Test = tuple[str, Path, str]


def listed(arguments: list[str]) -> Iterator[Test]:
    command = "cargo test --release --locked --no-run --message-format json-render-diagnostics".split()
    built = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if built.returncode:
        sys.exit("the tests did not build")
    for message in map(json.loads, built.stdout.splitlines()):
        if message.get("executable") and message["profile"]["test"]:
            program, folder = message["executable"], Path(message["manifest_path"]).parent
            listing = subprocess.check_output([program, "--list", *arguments], cwd=folder, text=True)
            for line in listing.splitlines():
                if line.endswith(": test"):
                    yield program, folder, line.removesuffix(": test")


def attempt(test: Test) -> tuple[str, str]:
    """The verdict, and the output."""
    program, folder, name = test
    # A crash would lose captured output, and a pipe would wait for servers that the test left.
    command = [program, "--exact", name, "--nocapture", *(["--ignored"] if "--ignored" in sys.argv else [])]
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        try:
            status = subprocess.call(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file, timeout=LIMIT_SECONDS
            )
            verdict = "ok" if status == 0 else "FAILED" if status > 0 else f"CRASHED (signal {-status})"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        file.seek(0)
        output = file.read()
    return "ignored" if verdict == "ok" and "; 1 ignored;" in output else verdict, output


def main() -> None:
    tests, verdicts = list(listed(sys.argv[1:])), Counter[str]()
    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
    try:
        for (_, folder, name), result in [(test, pool.submit(attempt, test)) for test in tests]:
            verdict, output = result.result()
            verdicts[verdict] += 1
            print(f"{verdict}: {folder.name} {name}", flush=True)
            if verdict not in ("ok", "ignored"):
                print(output[-20_000:], flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()) or "no test matched")
    sys.exit(not verdicts["ok"] or bool(set(verdicts) - {"ok", "ignored"}))


if __name__ == "__main__":
    main()
