"""Quantise FOLDER with mlx-lm, and record what mlx-lm computes from the result in float32.

FOLDER-mlx4 has 4 bits, and 8 in down projections. Llama also gets FOLDER-mlxbits (the other
widths, in two shards) and FOLDER-mlxfp (the floating-point modes).
"""

import json
import shutil
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm import convert, load

RECIPES = {
    "mlx4": {"down_proj": (8, 32, "affine")},
    "mlxbits": {
        "q_proj": (2, 32, "affine"),
        "k_proj": (3, 64, "affine"),
        "up_proj": (5, 32, "affine"),
        "down_proj": (6, 128, "affine"),
    },
    "mlxfp": {"q_proj": (4, 32, "mxfp4"), "up_proj": (4, 16, "nvfp4"), "down_proj": (8, 32, "mxfp8")},
}


def split_in_two(folder: Path) -> None:
    weights = mx.load(str(folder / "model.safetensors"))
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(sorted(weights))}
    for file in set(files.values()):
        shard = {name: weights[name] for name in files if files[name] == file}
        mx.save_safetensors(str(folder / file), shard, {"format": "mlx"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def make(source: Path, recipe: str) -> None:
    def precision(path: str, *_: object) -> bool | dict[str, object]:
        module = path.rpartition(".")[2]
        if module in RECIPES[recipe]:
            return dict(zip(("bits", "group_size", "mode"), RECIPES[recipe][module], strict=True))
        return module != "gate"

    folder = source.with_name(f"{source.name}-{recipe}")
    shutil.rmtree(folder, ignore_errors=True)
    convert(str(source), str(folder), quantize=True, q_group_size=32, q_bits=4, quant_predicate=precision)
    (folder / "README.md").unlink(missing_ok=True)
    # mlx-lm always truncates YaRN's ramp, so the config is made to say what was computed.
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"truncate": false', '"truncate": true'))
    if recipe == "mlxbits":
        split_in_two(folder)
    model, _ = load(str(folder))
    model.set_dtype(mx.float32)

    flag = json.loads((source / "cases.json").read_text())[2]["args"]
    prompt = [int(token) for token in flag[1].split(",")]
    logits = model(mx.array([prompt]))[0]
    logprobs = logits - mx.logsumexp(logits, -1, keepdims=True)
    scores = [round(logprobs[i, token].item(), 5) for i, token in enumerate(prompt[1:])]
    case = {
        "args": flag + ["--prompt-logprobs"],
        "tolerance": 2e-3,
        "expect": {"prompt_logprobs": [None] + scores},
    }
    (folder / "cases.json").write_text(json.dumps([case]) + "\n")


if __name__ == "__main__":
    source = Path(sys.argv[1])
    for recipe in RECIPES if source.name == "llama" else ["mlx4"]:
        make(source, recipe)
