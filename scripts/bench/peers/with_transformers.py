"""Print transformers' time from an image's five tiles to the first token, in a new process as ours is.

with_transformers.py MODEL IMAGE
"""

import json
import sys
import time

import torch
import transformers as hf
from PIL import Image

model = hf.AutoModelForImageTextToText.from_pretrained(sys.argv[1], dtype=torch.float32)
processor = hf.AutoProcessor.from_pretrained(sys.argv[1], size={"longest_edge": 1024})
chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
text = processor.apply_chat_template(chat, add_generation_prompt=True)
inputs = processor(text=text, images=[Image.open(sys.argv[2])], return_tensors="pt")
assert inputs["pixel_values"].shape[1] == 5

started = time.perf_counter()
model.generate(**inputs, max_new_tokens=1)
print(json.dumps({"seconds": time.perf_counter() - started}))
