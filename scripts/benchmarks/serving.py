"""The server: a repeated prefix, and a soak."""

import http.client
import json
import random
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from harness import MLXCEL, Json, Row, run, smollm2

CLIENTS = 8


@contextmanager
def server() -> Iterator[tuple[str, int]]:
    """Yield the address and the process id."""
    command = [MLXCEL, "serve", "--port", "0", "--model", smollm2(quantised=True)]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            yield process.stderr.readline().strip().removeprefix("listening on http://"), process.pid
        finally:
            process.terminate()


def post(address: str, route: str, body: Json, hang_up_after: float | None = None) -> str | None:
    with closing(http.client.HTTPConnection(address, timeout=300)) as connection:
        connection.request("POST", route, json.dumps(body))
        if hang_up_after is not None:
            time.sleep(hang_up_after)
            return None
        reply = connection.getresponse()
        return reply.read().decode() if reply.status == 200 else None


def prefix() -> Iterator[Row]:
    rng, cold, warm = random.Random(0), [], []
    with server() as (address, _):

        def first_token(start: list[int]) -> float:
            body, started = (
                {"prompt": start + rng.sample(range(49152), 8), "max_tokens": 1},
                time.perf_counter(),
            )
            assert post(address, "/v1/completions", body)
            return 1e3 * (time.perf_counter() - started)

        for _ in range(8):
            shared = rng.sample(range(49152), 1000)
            cold.append(first_token(shared))
            warm.append(first_token(shared))
    yield Row(
        "Time to the first token after a repeated prefix of 1000, SmolLM2 in 4 bits",
        "a new prefix",
        "ms",
        warm,
        cold,
        at_most=0.1,
    )


def is_answered(address: str, number: int) -> bool:
    """Send the soak's request of this number. Every tenth hangs up, and so has no answer."""
    rng = random.Random(number)
    text = " ".join(rng.choices(["rain", "river", "salt", "seven", "été", "🌍"], k=rng.randint(1, 30)))
    is_chat = rng.random() < 0.6
    body: Json = {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
    body |= {
        "max_tokens": rng.randint(1, 12),
        "temperature": rng.choice([0, 1]),
        "stream": rng.random() < 0.5,
    }
    scores = {"logprobs": True, "top_logprobs": 3} if is_chat else {"logprobs": 2, "echo": True}
    extras: list[Json] = [
        {},
        {},
        {"n": 2},
        {"stop": "e"},
        scores,
        {"response_format": {"type": "json_object"}},
    ]
    body |= rng.choice(extras)
    route = "/v1/chat/completions" if is_chat else "/v1/completions"
    if number % 10 == 9:
        return bool(
            post(address, route, body | {"max_tokens": 4000, "ignore_eos": True}, rng.uniform(0, 0.5))
        )
    reply = post(address, route, body) or ""
    endings = sum(reply.count(f'"finish_reason":"{reason}"') for reason in ("stop", "length"))
    return endings == body.get("n", 1) and reply.endswith("[DONE]\n\n") == body["stream"]


def soak() -> Iterator[Row]:
    answered, resident = 0, []
    with server() as (address, process), ThreadPoolExecutor(CLIENTS) as pool:
        for half in (range(500), range(500, 1000)):
            answered += sum(pool.map(lambda number: is_answered(address, number), half))
            resident.append(int(run("ps", "-o", "rss=", "-p", process)) * 1024 / 1e6)
    yield Row(
        "Whole replies in a soak of 1000 requests",
        "those that did not hang up",
        "",
        [answered],
        [900],
        at_least=1,
    )
    yield Row(
        "Resident memory after the soak", "halfway through it", "MB", resident[1:], resident[:1], at_most=1.05
    )
