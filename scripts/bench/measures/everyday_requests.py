"""The everyday requests of scripts/bench/requests, as bodies for /v1/chat/completions.

A file lists `requests` in the order in which they are sent. Each has a `kind` and a `user` message, and
may have a `system` message, the name of one of the file's `schemas`, or the names of some of its `tools`.
A schema is given by its properties, which are all required, as in OpenAI's strict mode.
"""

import tomllib
from dataclasses import dataclass

from harness import ROOT, Json

KINDS = {
    "edit": "editing a file",
    "extract": "extracting to a schema",
    "tools": "calling tools",
    "document": "answering from a document",
    "chat": "free chat",
}
MAX_TOKENS = 150


@dataclass
class Request:
    kind: str
    body: Json


def response_format(name: str, properties: Json) -> Json:
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "json_schema", "json_schema": {"name": name, "strict": True, "schema": schema}}


def tool(name: str, description: str, properties: Json, required: list[str]) -> Json:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def read(name: str) -> list[Request]:
    file = tomllib.loads((ROOT / f"scripts/bench/requests/{name}.toml").read_text())
    requests = []
    for entry in file["requests"]:
        messages = [{"role": role, "content": entry[role]} for role in ("system", "user") if role in entry]
        body: Json = {"messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
        if "schema" in entry:
            body["response_format"] = response_format(entry["schema"], file["schemas"][entry["schema"]])
        if "tools" in entry:
            body["tools"] = [tool(one, **file["tools"][one]) for one in entry["tools"]]
        requests.append(Request(entry["kind"], body))
    return requests
