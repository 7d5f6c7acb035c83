"""Store a transformers checkpoint of Whisper as mlx-community's are: a config, an archive and no tokenizer.

as_mlx_whisper.py SOURCE TARGET
"""

import json
import sys
from pathlib import Path

import mlx.core as mx

sys.path.append(str(Path(__file__).parents[3] / "references"))
from whisper_names import in_mlx_whisper  # noqa: E402

source, target = map(Path, sys.argv[1:])
sizes, tensors = in_mlx_whisper(source)
heads = json.loads((source / "generation_config.json").read_text())["alignment_heads"]
# MLX saves a transposed array in Fortran's order.
tensors["alignment_heads"] = mx.array(list(zip(*heads, strict=True)), dtype=mx.int64).T
mx.savez(str(target / "weights.npz"), **tensors)
(target / "config.json").write_text(json.dumps(sizes | {"model_type": "whisper"}))
