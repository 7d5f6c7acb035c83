#!/usr/bin/env python3
"""Save adapters as mlx-lm's trainer does, and record what mlx-lm computes with them in float32.

    make_mlx_adapters.py FIXTURES [NAME ...]

Writes FIXTURES/adapters/mlx-*. Needs only mlx-lm.
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model

TOLERANCE = 2e-3
ORDINARY = range(54, 310)
SCALE = 10.0
# The base, the kind, and the modules if not all those of the layers.
ADAPTERS: dict[str, tuple[str, str, list[str] | None]] = {
    "dora": ("qwen2-mlx4", "dora", None),
    "tied": ("qwen3-mlx4", "lora", ["model.embed_tokens", "self_attn.k_proj"]),
    "tied-head": ("qwen2-mlx4", "lora", ["model.embed_tokens"]),
    "experts": ("qwen3_moe-mlx4", "lora", None),
    "experts-one-by-one": ("mixtral", "lora", None),
    "ungated": ("nemotron_h-mlx4", "lora", None),
    "granite": ("granitemoehybrid-mlx4", "lora", None),
    "dora-apart": ("granitemoehybrid-dense", "dora", ["mlp.up_proj", "mlp.down_proj"]),
    "wrapped": ("gemma4-moe-mlx4", "lora", None),
}


def save(base: Path, kind: str, keys: list[str] | None, folder: Path) -> None:
    model, _ = load_model(base)
    model.freeze()
    settings: dict[str, Any] = {"rank": 2, "scale": SCALE, "dropout": 0.0} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(model, len(model.layers), settings, use_dora=kind == "dora")
    weights = dict(tree_flatten(model.trainable_parameters()))
    for name, p in weights.items():
        if name.endswith(".lora_b"):
            weights[name] = 0.25 / SCALE * mx.random.normal(p.shape)
        elif name.endswith(".m"):
            weights[name] = p * (1 + 0.2 * mx.random.normal(p.shape))
    folder.mkdir(parents=True)
    halved = {name: p.astype(mx.float16) for name, p in weights.items()}
    mx.save_safetensors(str(folder / "adapters.safetensors"), halved)
    config = {"fine_tune_type": kind, "num_layers": len(model.layers), "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config) + "\n")


def scores(base: Path, folder: Path | None, prompt: list[int]) -> mx.array:
    model, _ = load_model(base)
    if folder:
        model = load_adapters(model, str(folder))
    model.eval()
    model.set_dtype(mx.float32)
    logits = model(mx.array([prompt]))[0, :-1]
    return logits[mx.arange(len(prompt) - 1), mx.array(prompt[1:])] - mx.logsumexp(logits, axis=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixtures", type=Path)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    prompt = random.Random(0).choices(ORDINARY, k=23)
    for name in args.names or ADAPTERS:
        checkpoint, kind, keys = ADAPTERS[name]
        base, folder = args.fixtures / "checkpoints" / checkpoint, args.fixtures / "adapters" / f"mlx-{name}"
        shutil.rmtree(folder, ignore_errors=True)
        mx.random.seed(0)
        save(base, kind, keys, folder)
        adapted = scores(base, folder, prompt)
        moved = mx.median(mx.abs(adapted - scores(base, None, prompt)))
        assert moved > 25 * TOLERANCE, f"{name} moves the median log-probability by only {moved}"
        case = {
            "base": f"../../checkpoints/{checkpoint}",
            "args": ["--prompt-ids", ",".join(map(str, prompt)), "--prompt-logprobs"],
            "tolerance": TOLERANCE,
            "expect": {"prompt_logprobs": [None, *(round(float(score), 5) for score in adapted)]},
        }
        (folder / "cases.json").write_text(json.dumps([case]) + "\n")


if __name__ == "__main__":
    main()
