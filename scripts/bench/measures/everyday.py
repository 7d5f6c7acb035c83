"""Everyday requests through `serve`: default speculation against plain decoding and llama.cpp's server.

Earlier answers are a source of draft tokens, so no server process answers a request twice.
"""

import json
import re
import statistics
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import MLXCEL, Json, Row, converted, pulled
from llama_tools import gguf, llama_server

from . import everyday_requests
from .everyday_requests import KINDS, Request
from .serving import server


@dataclass
class Model:
    title: str
    hub_id: str
    form: str
    has_batches: bool


MODELS = {
    "smollm2-1.7b": Model("SmolLM2-1.7B in 4 bits", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "4-bit", False),
    # In 4 bits this model refuses plain questions, and often fails to call a tool.
    "granite-4.0-350m": Model("granite-4.0-350m in 8 bits", "ibm-granite/granite-4.0-350m", "8-bit", True),
}
TOKENS_A_PASS_TARGETS = {"edit": 3, "extract": 3, "tools": 2.2, "document": 1.5, "chat": 1}
NO_SLOWER = 0.97
# For each size, how many batches are timed.
BATCHES = {8: 4, 32: 2}
LLAMA_SPECULATION = (
    "--spec-type ngram-simple,ngram-mod --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
    " --spec-ngram-mod-n-match 3 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 3"
)
CHAT = "/v1/chat/completions"


@dataclass
class Options:
    """The defaults are those of the record."""

    binary: Path = MLXCEL
    requests: str = "report"
    per_kind: int = 3
    models: Sequence[str] = tuple(MODELS)
    peers: bool = True
    singly: bool = True
    batches: bool = True
    llama_speculation: Sequence[str] = (LLAMA_SPECULATION,)


@dataclass
class Answer:
    tokens: int
    seconds: float
    # From the first token to the last.
    decode_seconds: float
    accepted_draft_tokens: int = 0
    token_ids: list[int] | None = None

    def seconds_for(self, tokens: int) -> float:
        """The whole request's time, had the answer gone on at its own pace to this many tokens."""
        return self.seconds + (tokens - self.tokens) * self.decode_seconds / (self.tokens - 1)


# The answers of one server to each kind of request.
Answers = dict[str, list[Answer]]


def call(address: str, route: str, body: Json) -> Json:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{address}{route}", json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=300) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{route} refused {body}:\n{error.read().decode()}") from error


def chat(address: str, request: Request) -> Json:
    return call(address, CHAT, request.body | {"return_token_ids": True})


def seconds_to_first_tokens(address: str) -> float:
    """The sum over all requests so far. A stream cannot tell it, since a tool call's markup is held back."""
    with urllib.request.urlopen(f"http://{address}/metrics") as reply:
        (total,) = re.findall(r"time_to_first_token_seconds_sum (\S+)", reply.read().decode())
    return float(total)


def ask_mlxcel(address: str, request: Request) -> Answer:
    before, started = seconds_to_first_tokens(address), time.perf_counter()
    reply = chat(address, request)
    seconds = time.perf_counter() - started
    return Answer(
        tokens=reply["usage"]["completion_tokens"],
        seconds=seconds,
        decode_seconds=seconds - (seconds_to_first_tokens(address) - before),
        accepted_draft_tokens=reply["usage"]["completion_tokens_details"].get(
            "accepted_prediction_tokens", 0
        ),
        token_ids=reply["choices"][0]["token_ids"],
    )


def ask_llama(address: str, mlxcel_address: str, request: Request) -> Answer:
    """llama.cpp gets the tokens of mlxcel's prompt, so that both prefill the same and see the same tools."""
    conversation: Json = {key: request.body[key] for key in ("messages", "tools") if key in request.body}
    body = {
        "prompt": call(mlxcel_address, "/tokenize", conversation)["tokens"],
        "temperature": 0,
        "n_predict": request.body["max_tokens"],
    }
    if "response_format" in request.body:
        body["json_schema"] = request.body["response_format"]["json_schema"]["schema"]
    started = time.perf_counter()
    timings = call(address, "/completion", body)["timings"]
    return Answer(timings["predicted_n"], time.perf_counter() - started, timings["predicted_ms"] / 1e3)


def warm_up(ask: Callable[[Request], Answer]) -> None:
    for request in everyday_requests.read("warm-up"):
        ask(Request(request.kind, request.body | {"max_tokens": 16}))


@contextmanager
def mlxcel_servers(binary: Path, model: Path) -> Iterator[tuple[str, str]]:
    """Yield the addresses of two new, warm servers: one at its defaults, and one without speculation."""
    with (
        server(model=model, program=binary) as (speculating, _),
        server("--no-speculation", model=model, program=binary) as (plain, _),
    ):
        for address in (speculating, plain):
            warm_up(partial(ask_mlxcel, address))
        yield speculating, plain


def check_same(request: Request, speculating: list[int] | None, plain: list[int] | None) -> None:
    if speculating != plain:
        raise RuntimeError(f"speculation changed the answer to {request.body}:\n{speculating}\n{plain}")


def answer_in_turns(
    options: Options, model: Path, llama_model: Path | None, llama_settings: list[str]
) -> list[Answers]:
    """The answers with speculation, without it, and of llama.cpp at each setting."""
    with ExitStack() as servers:
        speculating, plain = servers.enter_context(mlxcel_servers(options.binary, model))
        sides = [partial(ask_mlxcel, speculating), partial(ask_mlxcel, plain)]
        for flags in llama_settings:
            assert llama_model
            address = servers.enter_context(llama_server(llama_model, *flags.split()))
            sides.append(partial(ask_llama, address, plain))
            warm_up(sides[-1])
        answers: list[Answers] = [{kind: [] for kind in KINDS} for _ in sides]
        turns = list(zip(sides, answers, strict=True))
        for request in everyday_requests.read(options.requests):
            if len(answers[0][request.kind]) < options.per_kind:
                for ask, of_side in turns:
                    of_side[request.kind].append(ask(request))
                check_same(request, *(side[request.kind][-1].token_ids for side in answers[:2]))
                turns.reverse()
    return answers


def tokens_a_pass(answers: list[Answer]) -> float:
    tokens = sum(answer.tokens for answer in answers)
    return tokens / (tokens - sum(answer.accepted_draft_tokens for answer in answers))


def decode_speeds(answers: Answers) -> dict[str, float]:
    return {
        kind: sum(one.tokens - 1 for one in of_kind) / sum(one.decode_seconds for one in of_kind)
        for kind, of_kind in answers.items()
    }


def whole_speeds(answers: Answers, ours: Answers) -> dict[str, float]:
    """Tokens a second with prefill included, for answers as long as ours."""
    speeds = {}
    for kind in KINDS:
        lengths = [one.tokens for one in ours[kind]]
        speeds[kind] = sum(lengths) / sum(map(Answer.seconds_for, answers[kind], lengths))
    return speeds


def mean(speeds: dict[str, float]) -> float:
    return statistics.geometric_mean(speeds.values())


def speed_rows(
    title: str,
    against: str,
    ours: dict[str, float],
    baseline: dict[str, float],
    mean_target: float,
    kind_target: float | None = None,
) -> Iterator[Row]:
    for kind, name in KINDS.items():
        yield Row(f"{title}, {name}", against, "tokens/s", [ours[kind]], [baseline[kind]], kind_target)
    yield Row(f"{title}, geometric mean", against, "tokens/s", [mean(ours)], [mean(baseline)], mean_target)


def single_requests(options: Options, title: str, model: Path, llama_model: Path | None) -> Iterator[Row]:
    settings = ["", *options.llama_speculation] if llama_model else []
    ours, plain, *llamas = answer_in_turns(options, model, llama_model, settings)
    for kind, name in KINDS.items():
        counts = [tokens_a_pass(ours[kind])], [tokens_a_pass(plain[kind])]
        target = TOKENS_A_PASS_TARGETS[kind]
        yield Row(f"Tokens a pass, {title}, {name}", "`--no-speculation`", "", *counts, at_least=target)
    speeds = decode_speeds(ours), decode_speeds(plain)
    yield from speed_rows(f"Decode, {title}", "`--no-speculation`", *speeds, 1.6, NO_SLOWER)
    if not llamas:
        return
    by_setting = {flags: whole_speeds(side, ours) for flags, side in zip(settings, llamas, strict=True)}
    for flags, of_setting in by_setting.items():
        print(f"llama-server {flags or 'at its defaults'}: {mean(of_setting):.3g} tokens/s", flush=True)
    rows = partial(speed_rows, f"Whole requests, {title}", ours=whole_speeds(ours, ours))
    yield from rows("llama.cpp's server", baseline=by_setting[""], mean_target=2)
    # Where speculation slows llama.cpp down, its best setting is its default.
    yield from rows("llama.cpp's server, tuned", baseline=max(by_setting.values(), key=mean), mean_target=1.3)


def decode_batch(address: str, batch: list[Request]) -> tuple[float, list[list[int]]]:
    """The tokens a second, and each answer. The prompts are prefilled first, so only decode is timed."""
    with ThreadPoolExecutor(len(batch)) as clients:
        list(clients.map(lambda request: call(address, CHAT, request.body | {"max_tokens": 0}), batch))
        started = time.perf_counter()
        replies = list(clients.map(partial(chat, address), batch))
        seconds = time.perf_counter() - started
    answers = [reply["choices"][0]["token_ids"] for reply in replies]
    return sum(map(len, answers)) / seconds, answers


def batches(options: Options, title: str, model: Path, size: int) -> Row:
    requests = everyday_requests.read(options.requests)
    ours: list[float] = []
    baseline: list[float] = []
    while len(ours) < BATCHES[size]:
        with mlxcel_servers(options.binary, model) as (speculating, plain):
            for start in range(0, len(requests) - size + 1, size)[: BATCHES[size] - len(ours)]:
                batch, answers = requests[start : start + size], {}
                turns = [(speculating, ours), (plain, baseline)]
                for address, speeds in reversed(turns) if len(ours) % 2 else turns:
                    speed, answers[address] = decode_batch(address, batch)
                    speeds.append(speed)
                for one in zip(batch, answers[speculating], answers[plain], strict=True):
                    check_same(*one)
    title = f"Decode of {size} everyday requests at once, {title}"
    return Row(title, "`--no-speculation`", "tokens/s", ours, baseline, at_least=NO_SLOWER)


def measure(options: Options) -> Iterator[Row]:
    for name in options.models:
        model = MODELS[name]
        original = pulled(model.hub_id, options.binary)
        folder = converted(original, name, model.form, options.binary)
        llama_model = gguf(original, name, model.form) if options.peers else None
        if options.singly:
            yield from single_requests(options, model.title, folder, llama_model)
        if options.batches and model.has_batches:
            yield from (batches(options, model.title, folder, size) for size in BATCHES)


def everyday() -> Iterator[Row]:
    return measure(Options(batches=False))


def everyday_batches() -> Iterator[Row]:
    batched = [name for name, model in MODELS.items() if model.has_batches]
    return measure(Options(models=batched, peers=False, singly=False))
