"""Drive a server of SmolLM2 in f32, whose key is `secret`, with OpenAI's own client.

openai_client.py BASE_URL FIXTURES_DIR
"""

import json
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pydantic

client = openai.OpenAI(base_url=sys.argv[1], api_key="secret", max_retries=0)
recorded = json.loads(Path(sys.argv[2], "smollm2.json").read_text())
FRANCE = recorded["answers"][0]


def ask(question=FRANCE["question"], **settings):
    settings = {"temperature": 0, "max_completion_tokens": 64} | settings
    return client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": question}], **settings
    )


class Client(unittest.TestCase):
    def test_concurrent_answers_are_those_of_transformers(self):
        answers = recorded["answers"] * 3
        with ThreadPoolExecutor(len(answers)) as pool:
            replies = list(pool.map(lambda answer: ask(answer["question"]), answers))
        for reply, answer in zip(replies, answers, strict=True):
            self.assertEqual(reply.choices[0].message.content, answer["text"])
            self.assertEqual(reply.usage.completion_tokens, len(answer["token_ids"]))

    def test_a_stream_joins_to_the_answer_and_reports_the_cache(self):
        ask()
        *chunks, last = ask(stream=True, stream_options={"include_usage": True})
        self.assertEqual("".join(chunk.choices[0].delta.content or "" for chunk in chunks), FRANCE["text"])
        self.assertEqual(chunks[-1].choices[0].finish_reason, "stop")
        self.assertEqual(last.usage.prompt_tokens_details.cached_tokens, len(FRANCE["prompt_token_ids"]) - 1)

    def test_stops_biases_and_logprobs(self):
        self.assertEqual(ask(stop="ce is").choices[0].message.content, "The capital of Fran")
        first = ask(logprobs=True, top_logprobs=2, max_completion_tokens=1).choices[0].logprobs.content[0]
        self.assertEqual((first.token, bytes(first.bytes)), ("The", b"The"))
        banned = ask(logit_bias={FRANCE["token_ids"][0]: -100}, max_completion_tokens=1)
        self.assertEqual(banned.choices[0].message.content, first.top_logprobs[1].token)

    def test_samples_follow_the_seed(self):
        def stories(**settings):
            return [
                choice.message.content
                for choice in ask("A story?", temperature=1, max_completion_tokens=12, **settings).choices
            ]

        self.assertEqual(stories(seed=3, n=2), stories(seed=3) + stories(seed=4))

    def test_an_echo_scores_a_page_as_transformers_does(self):
        page = Path(sys.argv[2], "page.txt").read_text()
        choice = client.completions.create(
            model="any", prompt=page, echo=True, logprobs=1, max_tokens=1
        ).choices[0]
        first, *scores, _ = choice.logprobs.token_logprobs
        self.assertIsNone(first)
        self.assertAlmostEqual(sum(scores) / len(scores), recorded["page_mean_logprob"], delta=1e-4)
        self.assertEqual(choice.logprobs.text_offset[-1], len(page))

    def test_a_typed_answer(self):
        class Capital(pydantic.BaseModel):
            city: Literal["Lyon", "Paris", "Rome"]
            is_in_europe: bool

        messages = [{"role": "user", "content": FRANCE["question"]}]
        reply = client.chat.completions.parse(
            model="any", messages=messages, response_format=Capital, temperature=0
        )
        self.assertEqual(reply.choices[0].message.parsed.city, "Paris")

    def test_a_streamed_tool_call_and_its_result(self):
        parameters = {
            "properties": {"city": {"enum": ["Paris"]}},
            "required": ["city"],
            "additionalProperties": False,
        }
        tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
        messages = [{"role": "user", "content": "The weather in Paris?"}]
        with client.chat.completions.stream(
            model="any", messages=messages, tools=tools, tool_choice="required"
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        (call,) = message.tool_calls
        self.assertEqual(
            (call.function.name, json.loads(call.function.arguments)), ("weather", {"city": "Paris"})
        )
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
        reply = client.chat.completions.create(model="any", messages=messages, tools=tools, max_tokens=1)
        self.assertEqual(reply.usage.completion_tokens, 1)

    def test_errors_have_their_types(self):
        self.assertEqual(
            [model.id for model in client.models.list()], ["HuggingFaceTB/SmolLM2-135M-Instruct"]
        )
        with self.assertRaises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.BadRequestError) as caught:
            ask("word " * 9000, stream=True)
        self.assertEqual(caught.exception.code, "context_length_exceeded")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
