"""Drive Ollama's API with its Python client and LangChain's, against the checkpoint of rigged.rs.

ollama_clients.py BASE_URL FIXTURES
"""

import json
import math
import sys
import unittest
from pathlib import Path
from typing import Literal

import ollama
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from pydantic import BaseModel

HEADERS = {"Authorization": "Bearer secret"}
LANGCHAIN = {"base_url": sys.argv[1], "client_kwargs": {"headers": HEADERS}}
FIXTURES = Path(sys.argv[2])
client = ollama.Client(sys.argv[1], headers=HEADERS)

ARGUMENTS = {"cmd": "echo forty'-'two", "max_output_tokens": 100}
REASONING = "It needs a command."
ANSWER = "The result came back."


def exec_command(cmd: str, max_output_tokens: int) -> str:
    """Run a command.

    Args:
        cmd: The command.
        max_output_tokens: The most that it may print.
    """
    return "forty-two"


# With room for other members, a random model may write one for ever.
class Verdict(BaseModel, extra="forbid"):
    colour: Literal["red", "green"]
    is_sure: bool


class OllamasClient(unittest.TestCase):
    def test_tool_loop(self):
        messages = [{"role": "user", "content": "Go."}]
        request = {"model": "rigged:latest", "tools": [exec_command], "think": True}
        chunks = list(client.chat(messages=messages, stream=True, **request))
        self.assertEqual("".join(chunk.message.thinking or "" for chunk in chunks), REASONING)
        streamed = [call for chunk in chunks for call in chunk.message.tool_calls or []]
        reply = client.chat(messages=messages, **request)
        self.assertEqual(reply.message.tool_calls, streamed)
        self.assertEqual([call.function.arguments for call in streamed], [ARGUMENTS])

        messages += [reply.message, {"role": "tool", "tool_name": "exec_command", "content": "forty-two"}]
        reply = client.chat(messages=messages, **request)
        self.assertEqual((reply.message.content, reply.done_reason), (ANSWER, "stop"))

    def test_generate(self):
        options = ollama.Options(num_predict=3, temperature=0, num_ctx=4096, seed=1)
        plain = client.generate("seer", "a", options=options, logprobs=True, top_logprobs=2)
        self.assertEqual([len(token.top_logprobs) for token in plain.logprobs], [2, 2, 2])
        self.assertEqual(plain.done_reason, "length")
        for more in [{"images": [FIXTURES / "cat.png"]}, {"context": plain.context}]:
            longer = client.generate("seer", "a", options=options, **more)
            self.assertGreater(longer.prompt_eval_count, plain.prompt_eval_count)
        verdict = client.generate("seer", "a", format=Verdict.model_json_schema(), options={"temperature": 0})
        Verdict.model_validate_json(verdict.response)

    def test_models(self):
        self.assertEqual([model.model for model in client.list().models], ["rigged", "seer", "bert"])
        self.assertIn("vision", client.show("seer").capabilities)
        self.assertEqual(client.generate("seer", keep_alive="1h").done_reason, "load")
        self.assertIn("seer", [model.name for model in client.ps().models])
        client.chat("seer", keep_alive=0)
        self.assertNotIn("seer", [model.name for model in client.ps().models])

    def test_errors(self):
        for call, status, expected in [
            (lambda: client.pull("llama3"), 400, "mlxcel models pull"),
            (lambda: list(client.pull("llama3", stream=True)), 400, "mlxcel models pull"),
            (lambda: client.delete("seer"), 400, "mlxcel models rm"),
            (lambda: client.generate("llama3", "a"), 404, "the models are"),
            (lambda: ollama.Client(sys.argv[1]).list(), 401, "API key"),
        ]:
            with self.assertRaises(ollama.ResponseError) as caught:
                call()
            self.assertEqual(caught.exception.status_code, status)
            self.assertIn(expected, caught.exception.error)


class LangChain(unittest.TestCase):
    def test_tool_loop(self):
        model = ChatOllama(model="rigged", reasoning=True, validate_model_on_init=True, **LANGCHAIN)
        model = model.bind_tools([exec_command])
        messages = [HumanMessage("Go.")]
        reply = model.invoke(messages)
        self.assertEqual(reply.additional_kwargs["reasoning_content"], REASONING)
        (call,) = reply.tool_calls
        self.assertEqual(call["args"], ARGUMENTS)
        self.assertGreater(reply.usage_metadata["output_tokens"], 0)
        messages += [reply, ToolMessage("forty-two", tool_call_id=call["id"])]
        self.assertEqual("".join(chunk.content for chunk in model.stream(messages)), ANSWER)

    def test_structured_output_and_text(self):
        model = ChatOllama(model="seer", temperature=0, **LANGCHAIN)
        self.assertIsInstance(model.with_structured_output(Verdict).invoke("a"), Verdict)
        text = OllamaLLM(model="seer", temperature=0, num_predict=4, **LANGCHAIN).invoke("a")
        self.assertEqual(
            text, client.generate("seer", "a", options={"temperature": 0, "num_predict": 4}).response
        )

    def test_embeddings(self):
        recorded = json.loads((FIXTURES / "retrieval/cases.json").read_text())
        case = next(case for case in recorded["cases"] if case["folder"] == "bert")
        vectors = OllamaEmbeddings(model="bert", **LANGCHAIN).embed_documents(recorded["texts"])
        for got, want in zip(vectors, case["embeddings"], strict=True):
            self.assertLess(math.dist(got, [value / math.hypot(*want) for value in want]), 1e-4)
        older = client.embeddings("bert", recorded["texts"][0]).embedding
        self.assertLess(math.dist(older, case["embeddings"][0]), 1e-4)


unittest.main(argv=sys.argv[:1])
