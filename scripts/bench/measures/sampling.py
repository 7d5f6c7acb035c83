"""What sampling and a grammar cost a decode step, at a vocabulary of 100,000."""

import json
from collections.abc import Iterator
from functools import partial

from harness import Row, column, converted, in_turns, mlxcel, pulled

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 6, "maxItems": 6}
PLAIN = "-n 120 --ignore-eos"
SIDES = {
    "greedy": f"{PLAIN} --temp 0".split(),
    "with `top_p`, `top_k` and a penalty": (
        f"{PLAIN} --temp 0.8 --top-p 0.9 --top-k 40 --repetition-penalty 1.1 --seed 1".split()
    ),
    "under a schema": ["-n", "400", "--temp", "0", "--json-schema", json.dumps(PEOPLE)],
}


def sampling() -> Iterator[Row]:
    model = converted(pulled("ibm-granite/granite-4.0-350m"), "granite-4.0-350m", "8-bit")
    prompt = "Invent six people, each with a name, an age and a city, as JSON."
    generate = partial(mlxcel, "generate --no-speculation", model, "-p", prompt)
    greedy, *others = in_turns(24, [partial(generate, *flags) for flags in SIDES.values()])
    for name, runs in zip(list(SIDES)[1:], others, strict=True):
        speeds = column(runs, "decode_tps"), column(greedy, "decode_tps")
        yield Row(f"Decode {name}, granite-4.0-350m in 8 bits", "greedy", "tokens/s", *speeds, at_least=0.95)
