#!/usr/bin/env python3
"""Record the prompt tokens that transformers gives images of many sizes, where the size decides them.

make_tilings.py FIXTURES_DIR
"""

import json
import random
import sys
from pathlib import Path

import transformers as hf
from common import Json
from PIL import Image

TILED = ["idefics3", "llama4", "llava_next", "lfm2_vl", "lfm2_vl-other"]
# Read whole, at their own aspect ratio.
WHOLE = ["gemma4", "gemma4_unified-other", "mistral3", "mistral3-other", "qwen3_vl", "qwen3_vl-other"]
WHOLE += ["kimi_k25", "kimi_k25-other"]
TINY = [(1, 1), (2, 1), (1, 7), (3, 17), (15, 16), (17, 16)]
# Qwen takes no image over 200 times as long as it is wide, and Pixtral none whose short side shrinks to nothing.
THIN = [
    (64, 1),
    (1, 65),
    (72, 1),
    (71, 1),
    (200, 1),
    (1, 200),
    (201, 1),
    (3000, 15),
    (47, 3000),
    (30_000, 1),
    (1, 30_000),
]
HUGE = [(1920, 1080), (4032, 3024), (2000, 2000), (500, 5000)]
# Odd multiples of half a token's side, of 16 pixels and of 12, where Python rounds to the even count.
HALVES = [
    (40, 40),
    (40, 56),
    (72, 40),
    (24, 88),
    (8, 104),
    (104, 24),
    (30, 66),
    (42, 54),
    (54, 54),
    (78, 30),
    (6, 150),
]


def tilings(folder: Path, sizes: list[tuple[int, int]]) -> list[Json]:
    processor = hf.AutoProcessor.from_pretrained(folder)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "x"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)

    def tokens(size: tuple[int, int]) -> list[int]:
        inputs = processor(
            text=[text], images=[[Image.new("RGB", size)]], add_special_tokens=False, return_tensors="pt"
        )
        return inputs["input_ids"][0].tolist()

    records = []
    for size in sizes:
        try:
            records.append({"size": size, "prompt_token_ids": tokens(size)})
        except ValueError as error:
            if size not in THIN:
                raise
            print(f"{folder.name} refuses {size}: {error}")
    return records


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    fixtures, rng = Path(sys.argv[1]), random.Random(0)
    chosen = [(32, 32), (33, 32), (64, 64), (5, 5), (96, 32), (200, 9), (9, 200), (640, 480)]
    chosen += [(rng.randint(8, 160), rng.randint(8, 160)) for _ in range(32)]
    sizes = dict.fromkeys(TILED, chosen) | dict.fromkeys(WHOLE, chosen + TINY + THIN + HUGE + HALVES)
    record = {name: tilings(fixtures / "checkpoints" / name, sizes[name]) for name in sizes}
    (fixtures / "tilings.json").write_text(json.dumps(record, separators=(",", ":")) + "\n")
