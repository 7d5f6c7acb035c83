"""The server: a repeated prefix, a restart, Ollama's route, and a soak."""

import http.client
import json
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from harness import MLXCEL, PAGE, ROOT, Json, Row, alternate, column, run, smollm2

CLIENTS = 8


@contextmanager
def server(
    *flags: str, model: object = None, program: object = MLXCEL, env: dict[str, str] | None = None
) -> Iterator[tuple[str, int]]:
    """Yield the address and the process id."""
    command = [program, "serve", "--port", "0", "--model", model or smollm2(quantised=True), *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            assert process.stderr
            line = process.stderr.readline().strip()
            if not line.startswith("listening on"):
                raise RuntimeError(f"{command} failed:\n{line}")
            yield line.removeprefix("listening on http://"), process.pid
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


def restart() -> Iterator[Row]:
    rng = random.Random(0)
    prefix = rng.sample(range(49152), 4000)

    def first_token(*flags: str) -> Json:
        body = {"prompt": prefix + rng.sample(range(49152), 8), "max_tokens": 1}
        with server(*flags) as (address, _):
            started = time.perf_counter()
            assert post(address, "/v1/completions", body)
            return {"seconds": time.perf_counter() - started}

    # Not in the system's temporary folder, which may be in memory.
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
        first_token("--prefix-cache-dir", folder)
        warm, cold = alternate(4, lambda: first_token("--prefix-cache-dir", folder), first_token)
    title = "Time to the first token after a restart, behind a prefix of 4000, SmolLM2 in 4 bits"
    times = column(warm, "seconds", 1e3), column(cold, "seconds", 1e3)
    yield Row(title, "no cache on disk", "ms", *times, at_most=0.1)


def ollama_route() -> Iterator[Row]:
    page = PAGE.read_text()
    question = {"role": "user", "content": "Tell a long story about it."}
    history = [{"role": role, "content": page} for role in ("user", "assistant")]
    # With drafts, whichever side ran second would copy the other's answer.
    with server("--no-speculation") as (address, _):

        def timed(route: str, body: Json) -> Json:
            started = time.perf_counter()
            assert post(address, route, body)
            return {"ms": 1e3 * (time.perf_counter() - started)}

        for title, messages, tokens in [
            ("32 tokens after a short question", [question], 32),
            ("256 tokens after a cached conversation", [*history, question], 256),
        ]:
            common = {"messages": messages, "stream": True}
            sampling = {"temperature": 0, "ignore_eos": True}
            as_ollama = common | {"options": sampling | {"num_predict": tokens}}
            as_openai = common | sampling | {"max_tokens": tokens}
            timed("/api/chat", as_ollama)
            ours, baseline = alternate(
                20, partial(timed, "/api/chat", as_ollama), partial(timed, "/v1/chat/completions", as_openai)
            )
            yield Row(
                f"Ollama's route, {title}, SmolLM2 in 4 bits",
                "OpenAI's route",
                "ms",
                column(ours, "ms"),
                column(baseline, "ms"),
                at_most=1.03,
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


def misbehave(address: str, number: int) -> socket.socket:
    """Open a connection that sends half a request or a bad one, or that asks for much and reads nothing."""
    much = {"prompt": "rain", "n": 4, "max_tokens": 60, "logprobs": 20, "stream": True, "ignore_eos": True}
    bodies = [
        json.dumps(much),
        '{"prompt": ' + "[" * 100_000,
        json.dumps({"prompt": [0] * 500_000}),
        json.dumps(
            {
                "prompt": "a",
                "response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}},
            }
        ),
    ]
    head = "POST /v1/completions HTTP/1.1\r\nHost: soak\r\nContent-Length: {}\r\n\r\n"
    requests = [head[:30], head.format(100) + "{", *(head.format(len(body)) + body for body in bodies)]
    host, port = address.rsplit(":", 1)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect((host, int(port)))
    connection.sendall(requests[number % len(requests)].encode())
    return connection


def soak() -> Iterator[Row]:
    answered, resident = 0, []
    # The prefix cache and the spare buffers grow until they are full, which must be before halfway.
    serving = server("--prefix-cache-size", "256MB")
    with serving as (address, process), ThreadPoolExecutor(CLIENTS) as pool, ExitStack() as left_open:

        def send(number: int) -> bool:
            if number % 20 == 0:
                left_open.enter_context(misbehave(address, number // 20))
            return is_answered(address, number)

        for half in (range(1000), range(1000, 2000)):
            answered += sum(pool.map(send, half))
            resident.append(int(run("ps", "-o", "rss=", "-p", process)) * 1024 / 1e6)
    yield Row(
        "Whole replies in a soak of 2000 requests, beside 100 that stall or are bad",
        "those that did not hang up",
        "",
        [answered],
        [1800],
        at_least=1,
    )
    yield Row(
        "Resident memory after the soak", "halfway through it", "MB", resident[1:], resident[:1], at_most=1.05
    )
