"""Ask each API, streamed and not, with its maker's client, and send each reply back.

damaged.py BASE_URL

Each line of stdin is a limit on tokens. For each, a line of stdout lists the calls that each of the
six replies held for its client.
"""

import json
import sys

import anthropic
import openai

SETTINGS = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
claude = anthropic.Anthropic(base_url=sys.argv[1], **SETTINGS)
gpt = openai.OpenAI(base_url=sys.argv[1] + "/v1", **SETTINGS)

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "keep": {"type": "string"}, "depth": {"type": "integer"}},
}
QUESTION = {"role": "user", "content": "Go."}
NEXT = {"role": "user", "content": "Go on."}


def messages(limit, is_streamed):
    request = {"model": "any", "tools": [{"name": "rm", "input_schema": SCHEMA}]}
    if is_streamed:
        with claude.messages.stream(**request, max_tokens=limit, messages=[QUESTION]) as stream:
            reply = stream.get_final_message()
    else:
        reply = claude.messages.create(**request, max_tokens=limit, messages=[QUESTION])
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    turns = [QUESTION, {"role": "assistant", "content": reply.content}]
    turns.append({"role": "user", "content": results} if results else NEXT)
    claude.messages.create(**request, max_tokens=1, messages=turns)
    return [[call.name, call.input] for call in calls]


def responses(limit, is_streamed):
    tools = [{"type": "function", "name": "rm", "parameters": SCHEMA, "strict": False}]
    request = {"model": "any", "tools": tools}
    if is_streamed:
        # As Codex does, take each item as it is done, whatever its status.
        with gpt.responses.stream(**request, max_output_tokens=limit, input=[QUESTION]) as stream:
            items = [event.item for event in stream if event.type == "response.output_item.done"]
    else:
        items = gpt.responses.create(**request, max_output_tokens=limit, input=[QUESTION]).output
    calls = [item for item in items if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    gpt.responses.create(**request, max_output_tokens=1, input=[QUESTION, *items, *(results or [NEXT])])
    return [[call.name, json.loads(call.arguments)] for call in calls]


def chat(limit, is_streamed):
    tools = [{"type": "function", "function": {"name": "rm", "parameters": SCHEMA}}]
    request = {"model": "any", "tools": tools}
    if is_streamed:
        with gpt.chat.completions.stream(**request, max_tokens=limit, messages=[QUESTION]) as stream:
            message = stream.until_done().current_completion_snapshot.choices[0].message
    else:
        reply = gpt.chat.completions.create(**request, max_tokens=limit, messages=[QUESTION])
        message = reply.choices[0].message
    calls = message.tool_calls or []
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls]
    gpt.chat.completions.create(**request, max_tokens=1, messages=[QUESTION, message, *(results or [NEXT])])
    return [[call.function.name, json.loads(call.function.arguments)] for call in calls]


for line in sys.stdin:
    try:
        seen = [
            api(int(line), is_streamed)
            for api in (messages, responses, chat)
            for is_streamed in (False, True)
        ]
    except Exception as error:
        seen = repr(error)
    print(json.dumps(seen), flush=True)
