"""Print how far a model is from its reference under mlx-lm in float32, over a text that is one window.

mlx_lm_distance.py TEXT MODEL REFERENCE
"""

import json
import sys

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import load

text, *folders = sys.argv[1:]
logprobs = []
for folder in folders:
    model, tokenizer = load(folder)
    model.set_dtype(mx.float32)
    logprobs.append(nn.log_softmax(model(mx.array([tokenizer.encode(text)[:-1]]))[0]))
own, reference = logprobs
divergence = nn.losses.kl_div_loss(own, reference, reduction="mean").item()
print(json.dumps([divergence, (own.argmax(-1) == reference.argmax(-1)).mean().item()]))
