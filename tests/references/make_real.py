#!/usr/bin/env python3
"""Record what transformers computes from the real test checkpoints, in float32.

make_real.py FIXTURES_DIR
"""

import sys
from pathlib import Path

import torch
import transformers as hf
from common import Json, write_json

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    folder = Path(sys.argv[1])
    write_json(folder / "smollm2.json", smollm2(folder))
