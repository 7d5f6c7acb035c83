"""Reference checkpoints of text models."""

from pathlib import Path

import torch
import transformers as hf
from common import (
    Forward,
    Json,
    greedy,
    ids_flag,
    in_chunks,
    longest,
    make_tokenizer,
    random_prompt,
    save_random,
    with_scores,
    with_variants,
    write_json,
)

LONG_PROMPT = 43


def forward_of(model: hf.PreTrainedModel) -> Forward:
    return lambda ids: model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def best_case(forward: Forward, length: int, attempts: int = 12) -> tuple[Json, list[int]]:
    """Of several random prompts, the one that decodes furthest, after its case."""
    best = longest(
        {"args": ids_flag(prompt), "prompt": prompt, "tolerance": 2e-3, "expect": greedy(forward, prompt)}
        for prompt in map(random_prompt, [length] * attempts)
    )
    prompt = best.pop("prompt")
    return best, prompt


def text_cases(model: hf.PreTrainedModel, length: int = LONG_PROMPT) -> list[Json]:
    forward = forward_of(model)
    short, _ = best_case(forward, 3)
    long, prompt = best_case(forward, length)
    return [short, with_scores(long, forward, prompt), *with_variants(long)]


def cases_without_images(model: hf.PreTrainedModel, length: int) -> list[Json]:
    """A vision model also reads token ids. The plain case is third, where make_mlx.py looks for it."""
    forward = forward_of(model)
    plain, prompt = best_case(forward, length, attempts=8)
    return [in_chunks(plain), with_scores(plain, forward, prompt), plain]


def make_text(config: Json, folder: Path) -> None:
    model = save_random(hf.AutoModelForCausalLM, config, folder)
    make_tokenizer().save_pretrained(folder)
    cases = text_cases(model)
    if (config.get("rope_scaling") or {}).get("type") == "longrope":  # decode across the limit
        crossing, _ = best_case(forward_of(model), config["original_max_position_embeddings"] - 3)
        cases.append(crossing)
    write_json(folder / "cases.json", cases)
