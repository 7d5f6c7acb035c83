"""How far the log-probabilities of rollouts are from other ways to score the same tokens."""

import json
import tempfile
from collections.abc import Iterator

from harness import PEER_SCRIPTS, SMOLLM2, Json, Row, run, torch_python

from .serving import post, server

TOLERANCE = 0.002


def ask(address: str, route: str, body: Json) -> Json:
    reply = post(address, route, body)
    assert reply
    return json.loads(reply)


def draw(address: str) -> list[Json]:
    """Sixteen sampled answers, each with all its `ids` and the `logprobs` of those that were drawn."""
    body = {
        "messages": [{"role": "user", "content": "Tell me a story."}],
        "n": 16,
        "seed": 0,
        "max_tokens": 64,
    }
    reply = ask(address, "/v1/chat/completions", body | {"logprobs": True, "return_token_ids": True})
    return [
        {
            "ids": reply["prompt_token_ids"] + choice["token_ids"],
            "logprobs": [token["logprob"] for token in choice["logprobs"]["content"]],
        }
        for choice in reply["choices"]
    ]


def differences(rollouts: list[Json], scores: list[list[float]]) -> list[float]:
    return [
        abs(drawn - scored)
        for rollout, rollout_scores in zip(rollouts, scores, strict=True)
        for drawn, scored in zip(reversed(rollout["logprobs"]), reversed(rollout_scores), strict=False)
    ]


def rollouts() -> Iterator[Row]:
    with server() as (address, _):
        drawn = draw(address)
        body = {"prompt": [one["ids"] for one in drawn], "max_tokens": 0, "echo": True, "logprobs": 0}
        choices = ask(address, "/v1/completions", body)["choices"]
    gaps = differences(drawn, [choice["logprobs"]["token_logprobs"] for choice in choices])
    title = "Tokens of 16 rollouts whose log-probability is exactly that in a prompt, SmolLM2 in 4 bits"
    yield Row(title, "all their tokens", "", [gaps.count(0)], [len(gaps)], at_least=1)


def rollouts_in_transformers() -> Iterator[Row]:
    python = torch_python()
    with server("--dtype", "f32", model=SMOLLM2) as (address, _):
        drawn = draw(address)
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump([one["ids"] for one in drawn], file)
        file.flush()
        scores = json.loads(run(python, PEER_SCRIPTS / "score_with_transformers.py", SMOLLM2, file.name))
    title = "Their largest difference from transformers', SmolLM2 in f32"
    yield Row(
        title,
        "the tolerance",
        "millionths",
        [1e6 * max(differences(drawn, scores))],
        [1e6 * TOLERANCE],
        at_most=1,
    )
