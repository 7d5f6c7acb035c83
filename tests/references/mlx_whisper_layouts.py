"""Save a transformers checkpoint of Whisper through mlx-whisper's own model, as mlx-community's are.

mlx_whisper_layouts.py SOURCE PLAIN QUANTISED UNPACKED

PLAIN gets `weights.safetensors`, and QUANTISED `weights.npz` in 4 bits. UNPACKED is a copy of SOURCE,
and gets the values that those 4 bits stand for.
"""

import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_whisper.whisper import ModelDimensions, Whisper
from whisper_names import in_mlx_whisper, renamed

FORMAT = {"group_size": 32, "bits": 4}


def main() -> None:
    source, plain, quantised, unpacked = map(Path, sys.argv[1:])
    sizes, tensors = in_mlx_whisper(source)
    model = Whisper(ModelDimensions(**sizes))
    # Loading strictly shows that these are mlx-whisper's names and shapes.
    model.load_weights([*tensors.items(), ("alignment_heads", model.alignment_heads)])
    mx.save_safetensors(str(plain / "weights.safetensors"), dict(tree_flatten(model.parameters())))
    # The oldest conversions name no model_type.
    (plain / "config.json").write_text(json.dumps(sizes))

    nn.quantize(model, **FORMAT)
    packed = dict(tree_flatten(model.parameters()))
    mx.savez(str(quantised / "weights.npz"), **packed)
    (quantised / "config.json").write_text(
        json.dumps(sizes | {"model_type": "whisper", "quantization": FORMAT})
    )
    stored = mx.load(str(source / "model.safetensors"))
    for name in stored:
        module = renamed(name).removesuffix(".weight")
        if f"{module}.scales" in packed:
            scales, biases = (packed[f"{module}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
            stored[name] = mx.dequantize(packed[f"{module}.weight"], scales, biases, **FORMAT)
    mx.save_safetensors(str(unpacked / "model.safetensors"), stored, {"format": "pt"})


if __name__ == "__main__":
    main()
