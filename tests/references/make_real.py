#!/usr/bin/env python3
"""Record what transformers computes from the real test checkpoints, in float32.

make_real.py FIXTURES_DIR [NAME ...]
"""

import sys
from pathlib import Path

import torch
import transformers as hf
from common import Json, write_json
from PIL import Image

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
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


def granite(_fixtures: Path) -> list[Json]:
    tokenizer = hf.AutoTokenizer.from_pretrained(GRANITE)
    model = hf.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)

    def answer(chat: Json) -> Json:
        text = tokenizer.apply_chat_template(
            chat["messages"], tools=chat.get("tools"), add_generation_prompt=True, tokenize=False
        )
        prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        whole = model.generate(prompt, do_sample=False, max_new_tokens=40)
        tokens = whole[0, prompt.shape[1] :]
        scores = model(whole, logits_to_keep=len(tokens) + 1).logits[0, :-1].log_softmax(-1)
        return {
            "chat": chat,
            "prompt_token_ids": prompt[0].tolist(),
            "token_ids": tokens.tolist(),
            "logprobs": [round(score, 5) for score in scores[range(len(tokens)), tokens].tolist()],
        }

    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    tools = [{"type": "function", "function": tool}]
    call = {"name": "get_weather", "arguments": {"city": "Boston"}}
    loop = [
        {"role": "user", "content": "What is the weather in Boston?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "a", "type": "function", "function": call}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Rain, 12 degrees."},
    ]
    plain = [{"messages": [{"role": "user", "content": question}]} for question in QUESTIONS]
    with_tools = [{"messages": messages, "tools": tools} for messages in (loop[:1], loop)]
    return [answer(chat) for chat in plain + with_tools]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    folder = Path(sys.argv[1])
    for record in (smollm2, smolvlm, granite):
        if record.__name__ in sys.argv[2:] or not sys.argv[2:]:
            write_json(folder / f"{record.__name__}.json", record(folder))
