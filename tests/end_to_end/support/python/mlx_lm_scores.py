"""Print mlx-lm's float32 log-probabilities of a prompt under each model.

mlx_lm_scores.py 1,2,3 FOLDER ...
"""

import json
import sys

import mlx.core as mx
from mlx_lm import load

prompt = [int(token) for token in sys.argv[1].split(",")]
for folder in sys.argv[2:]:
    model, _ = load(folder)
    model.set_dtype(mx.float32)
    logits = model(mx.array([prompt]))[0]
    logprobs = logits - mx.logsumexp(logits, -1, keepdims=True)
    print(json.dumps([logprobs[i, token].item() for i, token in enumerate(prompt[1:])]))
