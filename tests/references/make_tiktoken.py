#!/usr/bin/env python3
"""Record how tiktoken encodes with a small vocabulary in Kimi's files.

make_tiktoken.py FIXTURES_DIR
"""

import base64
import json
import sys
from pathlib import Path

import tiktoken
from tiktoken._educational import bpe_train

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = "|".join(
    [
        r"[\p{Han}]+",
        f"{LEAD}{UPPER}*{LOWER}+{ENDING}",
        f"{LEAD}{UPPER}+{LOWER}*{ENDING}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
TEXTS = [
    "The river's 12345 stones , aren't   they\tcold?\r\n\n1. Yes",
    "camelCase HTTPServer DON'T 中文abc語彙かな e\u0301 🌍\u200d!",
    "<|im_user|>qzx<|im_end|> [EOS]",
    "",
]
# By their places after the ranks. The published ones leave gaps too.
SPECIALS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 7: "<|im_user|>", 255: "[PAD]"}

if __name__ == "__main__":
    fixtures = Path(sys.argv[1])
    # Trained across the cuts between words, so that a wrong cut shows.
    text = (fixtures / "page.txt").read_text()[:1500] + " ".join(TEXTS[:2] * 4)
    ranks = bpe_train(text, 420, r" ?\S+|\s+", visualise=None)
    # No merge makes this token, so only a whole word gives it.
    ranks[b"qzx"] = len(ranks)
    specials = {name: len(ranks) + place for place, name in SPECIALS.items()}
    encoding = tiktoken.Encoding("kimi", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=specials)
    listed = {id_: {"content": name, "special": True} for name, id_ in specials.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": listed, "eos_token": "[EOS]"}
    files = {
        "config.json": json.dumps({"model_type": "kimi_k2"}),
        "tokenizer_config.json": json.dumps(settings),
        "tiktoken.model": "".join(
            f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()
        ),
    }
    ids = {text: encoding.encode(text, allowed_special="all") for text in TEXTS}
    (fixtures / "tiktoken.json").write_text(
        json.dumps({"files": files, "ids": ids}, ensure_ascii=False) + "\n"
    )
