"""Print mlx-lm's float32 log-probabilities of a prompt under each model.

mlx_lm_scores.py 1,2,3 FOLDER ...
"""

import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm import load
from mlx_lm.utils import load_model

prompt = [int(token) for token in sys.argv[1].split(",")]
for folder in sys.argv[2:]:
    # transformers opens Kimi K2's tokenizer only with the code in its repository, which the fixture lacks.
    is_kimi = json.loads(Path(folder, "config.json").read_text())["model_type"] == "kimi_k2"
    model, _ = load_model(Path(folder)) if is_kimi else load(folder)
    model.set_dtype(mx.float32)
    logits = model(mx.array([prompt]))[0]
    logprobs = logits - mx.logsumexp(logits, -1, keepdims=True)
    print(json.dumps([logprobs[i, token].item() for i, token in enumerate(prompt[1:])]))
