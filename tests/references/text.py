"""Reference checkpoints of text models."""

from pathlib import Path

import torch
import transformers as hf
from common import (
    Json,
    greedy,
    ids_flag,
    longest,
    make_tokenizer,
    random_prompt,
    save_random,
    with_variants,
    write_json,
)


def make_text(config: Json, folder: Path) -> None:
    model = save_random(hf.AutoModelForCausalLM, config, folder)
    make_tokenizer().save_pretrained(folder)

    def forward(ids: list[int]) -> torch.Tensor:
        return model(torch.tensor([ids]), use_cache=False).logits[0]

    def attempt(length: int) -> Json:
        prompt = random_prompt(length)
        return {
            "args": ids_flag(prompt),
            "prompt": prompt,
            "tolerance": 2e-3,
            "expect": greedy(forward, prompt),
        }

    short, long = (longest(attempt(length) for _ in range(12)) for length in (3, 43))
    prompt = long.pop("prompt")
    del short["prompt"]
    scores = forward(prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    scored = long | {
        "args": long["args"] + ["--prompt-logprobs"],
        "expect": long["expect"] | {"prompt_logprobs": [None] + [round(s, 5) for s in scores.tolist()]},
    }
    cases = [short, scored, *with_variants(long)]
    if (config.get("rope_scaling") or {}).get("type") == "longrope":  # decode across the limit
        crossing = longest(attempt(config["original_max_position_embeddings"] - 3) for _ in range(12))
        cases.append({key: value for key, value in crossing.items() if key != "prompt"})
    write_json(folder / "cases.json", cases)
