"""Print the primitives of mlx-lm's decode step in f32, for each of these checkpoints that it loads.

count_with_mlx_lm.py FOLDER...
"""

import io
import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

# mlxcel compiles only on Metal, so a count on a CPU is fair only without compilation.
mx.disable_compile()
counts = {}
for folder in map(Path, sys.argv[1:]):
    try:
        model, _ = load_model(folder)
    except ValueError:
        continue
    # On a CPU mlx-lm's experts run only in f32.
    model.set_dtype(mx.float32)
    cache = make_prompt_cache(model)
    for _ in range(8):
        logits, graph = model(mx.array([[0]]), cache=cache), io.StringIO()
        mx.export_to_dot(graph, logits)
        mx.eval(logits, [layer.state for layer in cache])
    counts[folder.name] = graph.getvalue().count("shape=rectangle")
print(json.dumps(counts))
