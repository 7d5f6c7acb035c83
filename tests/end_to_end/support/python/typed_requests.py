"""Print routes and bodies that hold each kind of block, item and tool that the SDKs define."""

import json
from collections.abc import Iterable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from anthropic.types.beta import BetaContentBlockParam, BetaSystemMessageParam, BetaToolUnionParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

# They need a server that stores, or that writes summaries.
REFUSED_ITEMS = {"item_reference", "compaction_trigger"}
USER_BLOCKS = {"tool_result", "image", "document", "search_result", "container_upload"}
QUESTION = {"role": "user", "content": "q"}
NEXT_TURN = [{"role": "assistant", "content": "a"}, QUESTION]


def examples(kind, depth):
    """Return values of a type, with optional members down to `depth`. Each varies one member."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return examples(arguments[0], depth)
    if origin in (Union, UnionType):
        return [value for one in arguments if one is not NoneType for value in examples(one, depth)]
    if origin is Literal:
        return list(arguments[:4])
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True).items()
        wanted = {name: hint for name, hint in hints if depth > 0 or get_origin(hint) is Required}
        members = {name: examples(hint, depth - 1) for name, hint in wanted.items()}
        first = {name: values[0] for name, values in members.items() if values}
        others = [{name: value} for name, values in members.items() for value in values[1:30]]
        return [first] + [first | other for other in others]
    if origin in (list, Iterable, Sequence) or "SequenceNotStr" in str(origin):
        return [[value] for value in examples(arguments[0], depth)]
    if origin is dict or kind is object:
        return [{}]
    return {str: ["a"], int: [1], float: [1.0], bool: [True]}.get(kind, [])


def all_of(kind):
    return examples(kind, 0) + examples(kind, 3)


def as_turn(block):
    if block["type"] in ("tool_addition", "tool_removal"):
        return {"role": "system", "content": [block]}
    return {"role": "user" if block["type"] in USER_BLOCKS else "assistant", "content": [block]}


def response(item):
    body = {"input": [QUESTION, item, *NEXT_TURN], "tools": [{"type": "function", "name": "f"}]}
    return "POST /v1/responses/input_tokens", body


def message(turns, tools=()):
    body = {"messages": [QUESTION, *turns], "tools": [{"name": "f", "input_schema": {}}, *tools]}
    return "POST /v1/messages/count_tokens", body


items = [item for item in all_of(ResponseInputItemParam) if item.keys() != {"id"}]
requests = [response(item) for item in items if item.get("type") not in REFUSED_ITEMS]
requests += [message([as_turn(block), *NEXT_TURN]) for block in all_of(BetaContentBlockParam)]
requests += [message([turn]) for turn in examples(BetaSystemMessageParam, 3)]
requests += [message([], [tool]) for tool in all_of(BetaToolUnionParam)]
print(json.dumps(requests))
