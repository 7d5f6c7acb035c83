"""Run a tool loop on each API with its maker's client, against the checkpoint of rigged.rs.

clients.py BASE_URL
"""

import json
import sys
import unittest

import anthropic
import openai

# The clients then check every reply and event against their own types.
SETTINGS = {"api_key": "secret", "max_retries": 0, "_strict_response_validation": True}
claude = anthropic.Anthropic(base_url=sys.argv[1], **SETTINGS)
gpt = openai.OpenAI(base_url=sys.argv[1] + "/v1", **SETTINGS)

NAME = "exec_command"
SCHEMA = {
    "type": "object",
    "properties": {"cmd": {"type": "string"}, "max_output_tokens": {"type": "integer"}},
    "required": ["cmd", "max_output_tokens"],
    "additionalProperties": False,
}
ARGUMENTS = {"cmd": "echo forty'-'two", "max_output_tokens": 100}
REASONING = "It needs a command."
PREAMBLE = "Running it."
ANSWER = "The result came back."
# With its two markers.
REASONING_TOKENS = 4


class ToolLoop(unittest.TestCase):
    def test_messages(self):
        def ask(messages, is_streamed):
            request = {"model": "any", "max_tokens": 99, "messages": messages, **conversation}
            if not is_streamed:
                return claude.messages.create(**request)
            with claude.messages.stream(**request) as stream:
                pieces.extend(event.partial_json for event in stream if event.type == "input_json")
                return stream.get_final_message()

        for is_streamed, display in [(False, "summarized"), (True, "summarized"), (True, "omitted")]:
            pieces = []
            conversation = {
                "system": [{"type": "text", "text": "Help.", "cache_control": {"type": "ephemeral"}}],
                "tools": [{"name": NAME, "input_schema": SCHEMA}],
                "thinking": {"type": "adaptive", "display": display},
            }
            messages = [{"role": "user", "content": "Go."}]
            first = ask(messages, is_streamed)
            thinking, text, call = first.content
            self.assertEqual(thinking.thinking, "" if display == "omitted" else REASONING)
            self.assertEqual((text.text, call.name, call.input), (PREAMBLE, NAME, ARGUMENTS))
            self.assertEqual(first.stop_reason, "tool_use")
            self.assertEqual(len(pieces) > 2, is_streamed)

            result = {"type": "tool_result", "tool_use_id": call.id, "content": "forty-two"}
            messages += [
                {"role": "assistant", "content": first.content},
                {"role": "user", "content": [result]},
            ]
            second = ask(messages, is_streamed)
            self.assertEqual(
                ([block.text for block in second.content], second.stop_reason), ([ANSWER], "end_turn")
            )
            count = claude.messages.count_tokens(model="any", messages=messages, **conversation)
            self.assertGreater(second.usage.cache_read_input_tokens, 0)
            self.assertEqual(
                second.usage.input_tokens + second.usage.cache_read_input_tokens, count.input_tokens
            )

    def test_responses(self):
        def ask(items, is_streamed):
            tools = [{"type": "function", "name": NAME, "parameters": SCHEMA, "strict": False}]
            request = {"model": "any", "instructions": "Help.", "input": items, "tools": tools}
            if not is_streamed:
                return gpt.responses.create(**request)
            with gpt.responses.stream(**request) as stream:
                events = list(stream)
                self.assertEqual([event.sequence_number for event in events], list(range(len(events))))
                pieces.extend(e.delta for e in events if e.type == "response.function_call_arguments.delta")
                return stream.get_final_response()

        for is_streamed in [False, True]:
            pieces = []
            items = [{"role": "user", "content": "Go."}]
            first = ask(items, is_streamed)
            reasoning, _, call = first.output
            self.assertEqual((reasoning.content[0].text, first.output_text), (REASONING, PREAMBLE))
            self.assertEqual((call.name, json.loads(call.arguments)), (NAME, ARGUMENTS))
            self.assertEqual(first.usage.output_tokens_details.reasoning_tokens, REASONING_TOKENS)
            self.assertEqual(len(pieces) > 2 and "".join(pieces) == call.arguments, is_streamed)

            result = {"type": "function_call_output", "call_id": call.call_id, "output": "forty-two"}
            second = ask([*items, *first.output, result], is_streamed)
            self.assertEqual((second.output_text, second.status), (ANSWER, "completed"))
            self.assertGreater(second.usage.input_tokens_details.cached_tokens, 0)
        count = gpt.responses.input_tokens.count(model="any", input="Go.")
        self.assertEqual(
            count.input_tokens, gpt.responses.create(model="any", input="Go.").usage.input_tokens
        )

    def test_chat_completions(self):
        def ask(messages, is_streamed):
            tools = [{"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}]
            request = {"model": "any", "messages": messages, "tools": tools}
            if not is_streamed:
                return gpt.chat.completions.create(**request).choices[0]
            with gpt.chat.completions.stream(**request) as stream:
                pieces.extend(e for e in stream if e.type == "tool_calls.function.arguments.delta")
                return stream.get_final_completion().choices[0]

        for is_streamed in [False, True]:
            pieces = []
            messages = [{"role": "user", "content": "Go."}]
            first = ask(messages, is_streamed)
            (call,) = first.message.tool_calls
            self.assertEqual((first.message.reasoning_content, first.message.content), (REASONING, PREAMBLE))
            self.assertEqual((call.function.name, json.loads(call.function.arguments)), (NAME, ARGUMENTS))
            self.assertEqual(first.finish_reason, "tool_calls")
            self.assertEqual(len(pieces) > 2, is_streamed)

            messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "forty-two"}]
            self.assertEqual(ask(messages, is_streamed).message.content, ANSWER)
            messages[-1]["content"] = "seven"
            self.assertEqual(ask(messages, is_streamed).message.content, "Something was lost.")

    def test_models_are_listed_as_each_client_types_them(self):
        (model,) = claude.models.list(limit=1)
        self.assertEqual((model.lifecycle, model.max_input_tokens), ("active", 100_000))
        self.assertFalse(claude.models.retrieve("any").capabilities.image_input.supported)
        (same,) = gpt.models.list()
        self.assertEqual((same.id, same.created), (model.id, model.created_at.timestamp()))

    def test_errors_have_their_types_and_ids(self):
        request = {"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": "x" * 150_000}]}
        with self.assertRaises(anthropic.AuthenticationError) as caught:
            claude.with_options(api_key="wrong").messages.create(**request)
        self.assertEqual(caught.exception.body["error"]["type"], "authentication_error")
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long") as caught:
            claude.messages.create(**request)
        self.assertTrue(caught.exception.request_id)
        with self.assertRaisesRegex(openai.BadRequestError, "nothing is stored") as caught:
            gpt.responses.create(model="any", input="Go.", previous_response_id="resp_1")
        self.assertTrue(caught.exception.request_id)
        self.assertEqual(caught.exception.param, "previous_response_id")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
