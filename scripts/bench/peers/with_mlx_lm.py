"""Print mlx-lm's speeds on random tokens.

with_mlx_lm.py FOLDER PROMPT_TOKENS GENERATED_TOKENS BATCH_SIZE
"""

import json
import sys
import time
from pathlib import Path

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.utils import load_model

model, config = load_model(Path(sys.argv[1]))
prompt_tokens, generated, batch_size = map(int, sys.argv[2:])
prompts = mx.random.randint(0, config["vocab_size"], [batch_size, prompt_tokens])


def alone() -> tuple[float, float]:
    started = time.perf_counter()
    arrivals = [time.perf_counter() for _ in generate_step(prompts[0], model, max_tokens=generated)]
    return prompt_tokens / (arrivals[0] - started), (generated - 1) / (arrivals[-1] - arrivals[0])


def together() -> tuple[float, float]:
    """As in `mlxcel bench`, no sequence stops early, and decoding is timed once all are prefilled."""
    batch = BatchGenerator(model, max_tokens=sys.maxsize, completion_batch_size=batch_size)
    batch.insert(prompts.tolist())
    started = time.perf_counter()
    while len(batch.next_generated()) < batch_size:
        pass
    prefill_seconds = time.perf_counter() - started
    # Each step starts the next one, which must be on the clock at both ends or at neither.
    mx.synchronize(batch.stream)
    started = time.perf_counter()
    tokens = sum(len(batch.next_generated()) for _ in range(generated))
    mx.synchronize(batch.stream)
    decode_seconds = time.perf_counter() - started
    batch.close()
    assert tokens == generated * batch_size
    return prompts.size / prefill_seconds, tokens / decode_seconds


# On Metal, the first run compiles the kernels.
for _ in range(2 if mx.metal.is_available() else 1):
    prefill_tps, decode_tps = alone() if batch_size == 1 else together()
print(json.dumps({"prefill_tps": prefill_tps, "decode_tps": decode_tps}))
