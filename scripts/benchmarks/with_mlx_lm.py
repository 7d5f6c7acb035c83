"""Print mlx-lm's speeds on random tokens, and what a decode step costs its host.

with_mlx_lm.py FOLDER PROMPT_TOKENS GENERATED_TOKENS
"""

import io
import json
import statistics
import sys
import time
from pathlib import Path

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

model, config = load_model(Path(sys.argv[1]))
prompt_tokens, generated = int(sys.argv[2]), int(sys.argv[3])

# These steps also warm it up.
cache, token, build_times = make_prompt_cache(model), mx.array([[0]]), []
for _ in range(8):
    started = time.perf_counter()
    logits = model(token, cache=cache)
    build_times.append(time.perf_counter() - started)
    graph = io.StringIO()
    mx.export_to_dot(graph, logits)
    mx.eval(logits)

prompt = mx.random.randint(0, config["vocab_size"], [prompt_tokens])
for _ in range(2 if mx.metal.is_available() else 1):
    started = time.perf_counter()
    arrivals = [time.perf_counter() for _ in generate_step(prompt, model, max_tokens=generated)]

result = {
    "prefill_tps": prompt_tokens / (arrivals[0] - started),
    "decode_tps": (generated - 1) / (arrivals[-1] - arrivals[0]),
    "primitives": graph.getvalue().count("shape=rectangle"),
    "build_seconds": statistics.median(build_times[1:]),
}
print(json.dumps(result))
