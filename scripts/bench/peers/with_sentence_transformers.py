"""Print the embeddings of a file's lines, and the time that tokenizing and embedding them took.

with_sentence_transformers.py MODEL FILE THREADS
"""

import json
import sys
import time
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

torch.set_num_threads(int(sys.argv[3]))
model = SentenceTransformer(sys.argv[1], device="cpu")
lines = Path(sys.argv[2]).read_text().splitlines()
# PyTorch's first call sets up its threads and kernels.
model.encode(lines[:32])

started = time.perf_counter()
embeddings = model.encode(lines)
print(json.dumps({"seconds": time.perf_counter() - started, "embeddings": embeddings.tolist()}))
