"""Print mlx-lm's logits as JSON.

mlx_logits.py FOLDER DTYPE TOKEN ...
"""

import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import load_model

if __name__ == "__main__":
    folder, dtype, *tokens = sys.argv[1:]
    model, _ = load_model(Path(folder))
    # The checkpoints are in bfloat16 already, but for the few tensors that mlx-lm keeps wide.
    if dtype == "float32":
        model.set_dtype(mx.float32)
    logits = model(mx.array([[int(token) for token in tokens]]))[0]
    print(json.dumps(logits.astype(mx.float32).tolist()))
