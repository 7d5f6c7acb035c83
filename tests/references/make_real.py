#!/usr/bin/env python3
"""Record what transformers computes from the real test checkpoints, in float32.

make_real.py FIXTURES_DIR
"""

import sys
from pathlib import Path

import torch
import transformers as hf
from common import Json, write_json
from PIL import Image

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ["What is the capital of France?", "Explain in a few sentences why the sky is blue."]


def smollm2(fixtures: Path) -> Json:
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM2)
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)

    def answer(question: str) -> Json:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=64)[0, len(prompt) :]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        return {"question": question, "prompt_token_ids": prompt, "token_ids": tokens.tolist(), "text": text}

    page = tokenizer((fixtures / "page.txt").read_text(), return_tensors="pt")["input_ids"]
    return {
        "answers": [answer(question) for question in QUESTIONS],
        "page_mean_logprob": -model(page, labels=page).loss.item(),
    }


def smolvlm(fixtures: Path) -> list[Json]:
    model = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)

    def answer(longest_edge: int) -> Json:
        processor = hf.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": longest_edge})
        content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(text=text, images=[Image.open(fixtures / "cat.png")], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0, len(prompt) :]
        return {
            "tiles": inputs["pixel_values"].shape[1],
            "prompt_token_ids": prompt,
            "token_ids": tokens.tolist(),
        }

    return [answer(longest_edge) for longest_edge in (2048, 1024, 512)]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    folder = Path(sys.argv[1])
    write_json(folder / "smollm2.json", smollm2(folder))
    write_json(folder / "smolvlm.json", smolvlm(folder))
