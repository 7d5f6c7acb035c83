"""Have a release's binary store a converted checkpoint and a prefix cache, and record its answers.

make_stored.py FIXTURES COMMIT BINARY
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

FLAGS = "generate --dtype f32 -n 6 --ignore-eos --logprobs"
PROMPT = "A prompt that is long enough to be worth keeping."
fixtures, name, binary = Path(sys.argv[1]), f"stored-by-{sys.argv[2]}", sys.argv[3]
folder = fixtures / name


def run(words: str, *more: object) -> str:
    # Only with MLX's operations is a prefix's key the same on every processor.
    env = os.environ | {"MLXCEL_KERNELS": "mlx"}
    return subprocess.check_output([binary, *words.split(), *map(str, more)], env=env, text=True)


def answer(model: str) -> dict[str, Any]:
    """The second run starts from what the first one stored."""
    arguments = "--json", "-m", fixtures / model, "-p", PROMPT, "--prefix-cache-dir", folder / "prefixes"
    first, second = (json.loads(run(FLAGS, *arguments)) for _ in range(2))
    results = {key: first[key] for key in ("token_ids", "logprobs")}
    return {
        "model": model,
        "flags": FLAGS,
        "prompt": PROMPT,
        "cached_tokens": second["cached_tokens"],
    } | results


folder.mkdir()
run("convert -q --q-group-size 32", "-m", fixtures / "checkpoints/llama", "--mlx-path", folder / "converted")
(folder / "converted/cases.json").unlink()
# Full attention, sliding windows and recurrent state.
answers = [answer(model) for model in (f"{name}/converted", "checkpoints/gemma3_text", "checkpoints/jamba")]
(folder / "answers.json").write_text("[\n" + ",\n".join(map(json.dumps, answers)) + "\n]\n")
