"""Run a tool loop on each API with its maker's client, against a model that was trained for tools.

real_loop.py BASE_URL
"""

import json
import sys
import unittest

import anthropic
import openai

SETTINGS = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
claude = anthropic.Anthropic(base_url=sys.argv[1], **SETTINGS)
gpt = openai.OpenAI(base_url=sys.argv[1] + "/v1", **SETTINGS)

QUESTION = {"role": "user", "content": "What is the weather in Paris right now?"}
TOOLS = [
    ("get_time", "Tells the current time in a time zone.", "zone"),
    ("get_weather", "Tells the current weather in a city.", "city"),
]
# No model could know this without the tool.
RESULT = json.dumps({"temperature_celsius": 23.7, "sky": "hail"})


def described(key):
    return [
        {
            "name": name,
            "description": description,
            key: {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]},
        }
        for name, description, argument in TOOLS
    ]


class ToolLoop(unittest.TestCase):
    def check(self, name, arguments, answer, cached_tokens, earlier_tokens):
        self.assertEqual((name, arguments), ("get_weather", {"city": "Paris"}))
        self.assertIn("23.7", answer)
        self.assertGreaterEqual(cached_tokens, earlier_tokens)

    def test_messages(self):
        def ask(messages, is_streamed):
            request = {
                "model": "any",
                "max_tokens": 99,
                "messages": messages,
                "tools": described("input_schema"),
            }
            if not is_streamed:
                return claude.messages.create(**request)
            with claude.messages.stream(**request) as stream:
                return stream.get_final_message()

        for is_streamed in [False, True]:
            first = ask([QUESTION], is_streamed)
            call = first.content[-1]
            result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
            turns = [
                QUESTION,
                {"role": "assistant", "content": first.content},
                {"role": "user", "content": [result]},
            ]
            second = ask(turns, is_streamed)
            self.assertEqual((first.stop_reason, second.stop_reason), ("tool_use", "end_turn"))
            earlier = first.usage.input_tokens + first.usage.cache_read_input_tokens
            self.check(
                call.name, call.input, second.content[0].text, second.usage.cache_read_input_tokens, earlier
            )

    def test_responses(self):
        def ask(items, is_streamed):
            tools = [{"type": "function", **tool} for tool in described("parameters")]
            request = {"model": "any", "max_output_tokens": 99, "input": items, "tools": tools}
            if not is_streamed:
                return gpt.responses.create(**request)
            with gpt.responses.stream(**request) as stream:
                return stream.get_final_response()

        for is_streamed in [False, True]:
            first = ask([QUESTION], is_streamed)
            call = first.output[-1]
            result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
            second = ask([QUESTION, *first.output, result], is_streamed)
            cached = second.usage.input_tokens_details.cached_tokens
            self.check(
                call.name, json.loads(call.arguments), second.output_text, cached, first.usage.input_tokens
            )

    def test_chat_completions(self):
        def ask(messages, is_streamed):
            tools = [{"type": "function", "function": tool} for tool in described("parameters")]
            request = {"model": "any", "max_tokens": 99, "messages": messages, "tools": tools}
            if not is_streamed:
                return gpt.chat.completions.create(**request)
            with gpt.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                return stream.get_final_completion()

        for is_streamed in [False, True]:
            first = ask([QUESTION], is_streamed)
            message = first.choices[0].message
            (call,) = message.tool_calls
            result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
            second = ask([QUESTION, message, result], is_streamed)
            arguments = json.loads(call.function.arguments)
            cached = second.usage.prompt_tokens_details.cached_tokens
            answer = second.choices[0].message.content
            self.check(call.function.name, arguments, answer, cached, first.usage.prompt_tokens)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
