"""Give a checkpoint nvfp4 experts with global scales, and write beside it the floats that MLX makes of them.

mlx_global_scale.py SOURCE PACKED UNPACKED
"""

import json
import shutil
import sys
from pathlib import Path

import mlx.core as mx

source, packed_folder, unpacked_folder = map(Path, sys.argv[1:])
packed = mx.load(str(source / "model.safetensors"))
unpacked = dict(packed)
for name in [name for name in packed if ".experts.0." in name]:
    count = sum(
        other.startswith(name.split(".experts.")[0]) and other.endswith(name.split(".experts.0")[1])
        for other in packed
    )
    names = [name.replace(".experts.0.", f".experts.{expert}.") for expert in range(count)]
    parts = []
    for each in names:
        weight = packed.pop(each).astype(mx.float32)
        scale = mx.abs(weight).max()
        codes, scales = mx.quantize(weight, mode="nvfp4", global_scale=scale)
        unpacked[each] = mx.dequantize(codes, scales, mode="nvfp4", global_scale=scale, dtype=mx.float32)
        parts.append((codes, scales, scale))
    module = name.replace(".experts.0.", ".switch_mlp.").removesuffix("weight")
    for part, arrays in zip(["weight", "scales", "global_scale"], zip(*parts, strict=True), strict=True):
        packed[module + part] = mx.stack(list(arrays))

for folder, tensors in [(packed_folder, packed), (unpacked_folder, unpacked)]:
    shutil.copytree(source, folder)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
config = json.loads((source / "config.json").read_text())
config["quantization"] = {"mode": "nvfp4", "bits": 4, "group_size": 16}
(packed_folder / "config.json").write_text(json.dumps(config))
