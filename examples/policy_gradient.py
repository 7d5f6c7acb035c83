"""Trains a LoRA by policy gradient on rollouts from mlxcel, and swaps it in each round.

    pip install torch peft openai
    mkdir adapters
    mlxcel serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype f32 --allow-updates-from adapters &
    python examples/policy_gradient.py adapters

The reward is 1 for an answer that names the right city and ends within 16 tokens, and 0 for any other.
"""

import argparse
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from openai import OpenAI
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = "policy"
CAPITALS = {
    "Austria": "Vienna",
    "Egypt": "Cairo",
    "France": "Paris",
    "Germany": "Berlin",
    "Greece": "Athens",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Spain": "Madrid",
}
PROMPTS_PER_ROUND = 3
SAMPLES = 8
MAX_TOKENS = 16


@dataclass
class Group:
    """The samples of one prompt. Token ids come from the server, so nothing is tokenized twice."""

    prompt: list[int]
    answers: list[list[int]]
    logprobs: list[list[float]]
    rewards: list[float]


def swap_in(client: OpenAI, policy: PeftModel, updates: Path) -> None:
    # The server has read the folder by the time it replies.
    with tempfile.TemporaryDirectory(dir=updates.resolve()) as folder:
        policy.save_pretrained(folder, save_embedding_layers=False)
        client.post("/load_lora_adapter", body={"lora_name": ADAPTER, "lora_path": folder}, cast_to=object)


def roll_out(client: OpenAI, country: str) -> Group:
    reply = client.chat.completions.create(
        model=ADAPTER,
        messages=[
            {"role": "system", "content": "Be helpful."},
            {"role": "user", "content": f"Tell me the capital of {country}, and why."},
        ],
        n=SAMPLES,
        max_tokens=MAX_TOKENS,
        # With no filter and a temperature of 1, the samples are the policy's own.
        temperature=1.0,
        seed=random.getrandbits(48),
        logprobs=True,
        extra_body={"return_token_ids": True},
    )
    return Group(
        prompt=reply.prompt_token_ids,
        answers=[choice.token_ids for choice in reply.choices],
        logprobs=[[token.logprob for token in choice.logprobs.content] for choice in reply.choices],
        rewards=[
            float(choice.finish_reason == "stop" and CAPITALS[country] in (choice.message.content or ""))
            for choice in reply.choices
        ],
    )


def padded(rows: list[list[int]] | list[list[float]]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def add_gradient(policy: PeftModel, group: Group) -> float:
    """Returns how far the server's log-probabilities are from the policy's, at most."""
    answers = padded(group.answers)
    is_token = padded([[1] * len(answer) for answer in group.answers])
    inputs = torch.cat([torch.tensor([group.prompt] * SAMPLES), answers[:, :-1]], dim=1)
    logits = policy(input_ids=inputs, logits_to_keep=answers.shape[1], use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0] * is_token

    rewards = torch.tensor(group.rewards)
    advantages = rewards - rewards.mean()
    loss = -(advantages * logprobs.sum(-1)).mean()
    loss.backward()
    return (logprobs.detach() - padded(group.logprobs)).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a LoRA on rollouts from mlxcel.")
    parser.add_argument("updates", type=Path, help="the server's --allow-updates-from")
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    client = OpenAI(base_url=args.url, api_key="none")
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    policy = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([weight for weight in policy.parameters() if weight.requires_grad], lr=3e-4)

    swap_in(client, policy, args.updates)
    for number in range(1, args.rounds + 1):
        groups = [roll_out(client, country) for country in random.sample(list(CAPITALS), PROMPTS_PER_ROUND)]
        optimizer.zero_grad()
        gap = max(add_gradient(policy, group) for group in groups)
        optimizer.step()
        swap_in(client, policy, args.updates)
        reward = sum(sum(group.rewards) for group in groups) / (PROMPTS_PER_ROUND * SAMPLES)
        print(f"round {number:2}: reward {reward:.2f}, log-probabilities within {gap:.5f}", flush=True)


if __name__ == "__main__":
    main()
