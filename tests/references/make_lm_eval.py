"""Write a task for lm-evaluation-harness, with transformers' log-probability of each choice in float32.

make_lm_eval.py FIXTURES_DIR
"""

import json
import sys
from pathlib import Path

import torch
import transformers as hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTRIES = ["France", "Japan", "Burkina Faso"]
CITIES = ["Paris", "Tokyo", "Ouagadougou"]


def main() -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def score(question: str, choice: str) -> float:
        ids = tokenizer(f"{question} {choice}", return_tensors="pt").input_ids
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return round(logprobs[len(tokenizer(question).input_ids) - 1 :].sum().item(), 5)

    with Path(sys.argv[1], "lm_eval/capitals.jsonl").open("w") as file:
        for answer, country in enumerate(COUNTRIES):
            question = f"The capital of {country} is"
            logprobs = [score(question, city) for city in CITIES]
            line = {"question": question, "choices": CITIES, "answer": answer, "logprobs": logprobs}
            print(json.dumps(line), file=file)


if __name__ == "__main__":
    main()
