"""One model over two processes on loopback, against one process. Each has one thread."""

import json
import random
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack

from harness import IS_MAC, MLXCEL, Json, Row, alternate, column, peak_resident_bytes

from .adapters import base

PROMPT = ",".join(map(str, random.Random(0).choices(range(1000, 100_000), k=2048)))
THREADS = [] if IS_MAC else ["--threads", "1"]


def free_addresses(count: int) -> str:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return ",".join(f"127.0.0.1:{server.getsockname()[1]}" for server in servers)


def generate(count: int) -> Json:
    """The first host's record, with the most memory that any of `count` hosts has had resident."""
    flags = ["--model", str(base()), *THREADS]
    if count > 1:
        flags += ["--hosts", free_addresses(count)]
    commands = [
        ["generate", "--json", "--prompt-ids", PROMPT, "-n", "65", "--ignore-eos", "--no-speculation"]
    ]
    commands += [["worker", "--rank", str(rank)] for rank in range(1, count)]
    processes = [
        subprocess.Popen(
            [MLXCEL, *words, *flags], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        for words in commands
    ]
    assert processes[0].stdout
    record: Json = json.load(processes[0].stdout)
    return record | {"resident_bytes": max(map(peak_resident_bytes, processes))}


def hosts() -> Iterator[Row]:
    split, whole = alternate(6, lambda: generate(2), lambda: generate(1))
    assert all(record["token_ids"] == whole[0]["token_ids"] for record in split)
    for title, key, unit, scale, at_least, at_most in [
        ("Prefill of 2048 tokens", "prefill_tps", "tokens/s", 1, 1.5, None),
        ("Decode", "decode_tps", "tokens/s", 1, 0.9, None),
        ("The larger resident memory", "resident_bytes", "MB", 1e-6, None, 0.7),
    ]:
        yield Row(
            f"{title}, Llama 3.2 1B shape on two hosts",
            "one process with one thread",
            unit,
            column(split, key, scale),
            column(whole, key, scale),
            at_least=at_least,
            at_most=at_most,
            random_weights=True,
        )
