"""Write a 4-bit checkpoint with random weights for the config.json in a folder.

    random_checkpoint.py FOLDER

mlx-lm supplies the names and the shapes of the tensors, so this takes any family that it has.
"""

import importlib
import json
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten

GROUP = 64


def write(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    family = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    # The model is lazy, so its own weights are never computed.
    model = family.Model(family.ModelArgs.from_dict(config))
    nn.quantize(model, GROUP, 4)
    rng, weights = np.random.default_rng(0), {}
    for name, like in tree_flatten(model.parameters()):
        if like.dtype == mx.uint32:
            weights[name] = mx.array(rng.integers(0, 2**32, like.shape, np.uint32))
        elif name.endswith((".scales", ".biases")):
            scale = 0.2 / (like.shape[-1] * GROUP) ** 0.5
            weights[name] = mx.full(
                like.shape, scale if name.endswith("scales") else -7.5 * scale, mx.bfloat16
            )
        else:
            weights[name] = mx.ones(like.shape, mx.bfloat16)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    config["quantization"] = {"group_size": GROUP, "bits": 4}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
