"""Print the rows of the `everyday` measure for any binary and requests, and leave the record alone."""

import argparse
import signal
import sys
from pathlib import Path

import page
from harness import Unavailable
from measures.everyday import MODELS, Options, measure


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/bench/everyday", description=__doc__, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("--binary", type=lambda path: Path(path).resolve(), help="default: target/release/mlxcel")
    add("--requests", choices=["tune", "report"], default="tune", help="default: tune")
    add("--per-kind", type=int, choices=range(1, 8), help="requests of each kind to send singly; default: 3")
    add("--models", nargs="+", choices=MODELS, help="default: both")
    add("--no-peers", dest="peers", action="store_false", help="leave out llama.cpp")
    add("--no-batches", dest="batches", action="store_false", help="leave out the small model's batches")
    add(
        "--llama-speculation",
        action="append",
        metavar="FLAGS",
        help="llama-server's flags for speculation, as one word; repeat it to compare settings",
    )
    options = Options(**vars(parser.parse_args()))
    # So that the measure stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(page.TABLE_HEAD)
    try:
        for row in measure(options):
            print(page.line(vars(row)), flush=True)
    except Unavailable as reason:
        sys.exit(str(reason))


if __name__ == "__main__":
    main()
