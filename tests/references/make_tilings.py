#!/usr/bin/env python3
"""Record the prompt tokens that transformers gives images of many sizes, in the families that tile.

make_tilings.py FIXTURES_DIR
"""

import json
import random
import sys
from pathlib import Path

import transformers as hf
from common import Json
from PIL import Image


def tilings(folder: Path, sizes: list[tuple[int, int]]) -> list[Json]:
    processor = hf.AutoProcessor.from_pretrained(folder)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "x"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)

    def tokens(size: tuple[int, int]) -> list[int]:
        inputs = processor(
            text=[text], images=[[Image.new("RGB", size)]], add_special_tokens=False, return_tensors="pt"
        )
        return inputs["input_ids"][0].tolist()

    return [{"size": size, "prompt_token_ids": tokens(size)} for size in sizes]


if __name__ == "__main__":
    fixtures, rng = Path(sys.argv[1]), random.Random(0)
    chosen = [(32, 32), (33, 32), (64, 64), (5, 5), (96, 32), (200, 9), (9, 200), (640, 480)]
    chosen += [(rng.randint(8, 160), rng.randint(8, 160)) for _ in range(32)]
    record = {
        name: tilings(fixtures / "checkpoints" / name, chosen)
        for name in ("idefics3", "llama4", "llava_next")
    }
    (fixtures / "tilings.json").write_text(json.dumps(record, separators=(",", ":")) + "\n")
