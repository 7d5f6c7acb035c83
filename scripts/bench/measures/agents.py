"""The server under an agent: a conversation that grows, and a restart."""

import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import MLXCEL, PAGE, ROOT, Json, Row, alternate, column, run

from .serving import post, server

FIXTURES = ROOT / "tests/fixtures"
FAMILIES = {
    "llama": "attention (Llama)",
    "gemma3_text": "windows (Gemma 3)",
    "qwen3_5_text": "recurrent state (Qwen3.5)",
}
# Each question after the first makes the template drop the reasoning of earlier tool calls.
QUESTION_TURNS = (0, 4, 9)


def turns() -> Iterator[Json]:
    """Yield ten requests, each adding a tool call and its result, or a new question, to the one before."""
    text = PAGE.read_text()
    tools = json.loads((FIXTURES / "conversations/agent.json").read_text())["tools"]
    messages: list[Json] = [{"role": "system", "content": text[:1000]}]
    for turn in range(10):
        reply: Json = {"role": "assistant", "content": "", "reasoning_content": f"Step {turn} comes next."}
        if turn in QUESTION_TURNS:
            messages += [reply | {"content": "It will rain."}] if turn else []
            messages.append({"role": "user", "content": f"And the weather on day {turn}?"})
        else:
            function = {"name": "forecast", "arguments": json.dumps({"days": turn})}
            call = {"id": f"call{turn:05}", "type": "function", "function": function}
            messages.append(reply | {"tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text[turn:][:600]})
        yield {"messages": list(messages), "tools": tools}


def token_ids(model: Path, template: Path, request: Json) -> list[int]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(request, file)
        file.flush()
        flags = "--model", model, "--chat-template", template, "--messages", file.name
        return json.loads(run(MLXCEL, "tokenize", "--json", *flags))["prompt_token_ids"]


def reuse(model: Path, template: Path) -> tuple[int, int]:
    """The tokens that came from the cache, and the tokens that each prompt shares with the previous one."""
    cached = seen = 0
    before: list[int] = []
    with server("--chat-template", str(template), "--context-length", "32000", model=model) as (address, _):
        for request in turns():
            reply = post(address, "/v1/chat/completions", request | {"max_tokens": 300, "ignore_eos": True})
            assert reply
            prompt = token_ids(model, template, request)
            repeated = len(os.path.commonprefix([before, prompt]))
            cached += min(repeated, json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"])
            seen += repeated
            before = prompt
    return cached, seen


def conversation() -> Iterator[Row]:
    for name, kind in FAMILIES.items():
        cached, seen = reuse(FIXTURES / "checkpoints" / name, FIXTURES / "agent.jinja")
        title = f"Tokens from the cache in ten turns of an agent, with {kind}"
        yield Row(title, "those already seen", "", [cached], [seen], at_least=0.95, random_weights=True)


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
