"""Print transformers' log-probability in float32 of each token but the first, for each list of ids in a file.

score_with_transformers.py MODEL JSON_FILE
"""

import json
import sys
from pathlib import Path

import torch
import transformers as hf

model = hf.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
scores = []
for ids in map(torch.tensor, json.loads(Path(sys.argv[2]).read_text())):
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    scores.append(logprobs.gather(1, ids[1:, None])[:, 0].tolist())
print(json.dumps(scores))
