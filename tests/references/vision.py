"""Reference checkpoints of vision-language models."""

from pathlib import Path

import numpy as np
import torch
import transformers as hf
from common import ID, TEMPLATE, Json, greedy, longest, make_tokenizer, save_random, with_variants, write_json
from PIL import Image


def make_processor(name: str, config: Json) -> tuple[hf.ProcessorMixin, dict[str, int]]:
    """Return the processor and the token ids that the model's config must carry."""
    clip = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    llava: Json = {
        "patch_size": 8,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
        "chat_template": TEMPLATE.replace("IMAGE", "<image>"),
    }
    image = {"image_token_index": ID["<image>"]}
    if name == "llava":
        return hf.LlavaProcessor(hf.CLIPImageProcessor(**clip), make_tokenizer(), **llava), image
    if name == "llava_next":
        pixels = hf.LlavaNextImageProcessor(**clip, image_grid_pinpoints=config["image_grid_pinpoints"])
        return hf.LlavaNextProcessor(pixels, make_tokenizer(), **llava), image
    if name == "fast_vlm":
        pixels = hf.CLIPImageProcessor(
            size={"shortest_edge": 128},
            crop_size={"height": 128, "width": 128},
            image_mean=[0.0] * 3,
            image_std=[1.0] * 3,
        )
        return hf.LlavaProcessor(
            pixels, make_tokenizer(), patch_size=64, chat_template=llava["chat_template"]
        ), image
    if name == "idefics3":
        pixels = hf.Idefics3ImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
        processor = hf.Idefics3Processor(pixels, make_tokenizer(), 4, llava["chat_template"])
        return processor, {"image_token_id": ID["<image>"]}
    if name == "gemma3":
        names = {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        }
        processor = hf.Gemma3Processor(
            hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
            make_tokenizer(extra_special_tokens=names),
            TEMPLATE.replace("IMAGE", names["boi_token"]),
            4,
        )
    else:
        names = {"boi_token": "<|image_start|>", "eoi_token": "<|image_end|>", "image_token": "<|patch|>"}
        processor = hf.Llama4Processor(
            hf.Llama4ImageProcessor(size={"height": 32, "width": 32}, max_patches=4),
            make_tokenizer(),
            patch_size=8,
            chat_template=TEMPLATE.replace("IMAGE", "<|image|>"),
        )
    return processor, {f"{key}_index": ID[token] for key, token in names.items()}


def smooth_image(width: int, height: int) -> Image.Image:
    """Low-frequency colour, so that resizing libraries agree closely on it."""
    coarse = torch.randint(0, 256, (3, 4, 3), dtype=torch.uint8).numpy()
    return Image.fromarray(np.asarray(coarse)).resize((width, height), Image.BICUBIC)


def make_vision(name: str, config: Json, folder: Path) -> None:
    processor, token_ids = make_processor(name, config)
    model = save_random(hf.AutoModelForImageTextToText, config | token_ids, folder)
    processor.save_pretrained(folder)
    images = {"wide.png": smooth_image(90, 50), "tall.png": smooth_image(40, 70)}
    for file, image in images.items():
        image.save(folder / file)
    resize_slack = {"gemma3": 0.005, "fast_vlm": 0.008}.get(name, 0.02)  # few image tokens: tighter

    def attempt(files: list[str], text: str) -> Json:
        content = [{"type": "image"} for _ in files] + [{"type": "text", "text": text}]
        rendered = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = dict(
            processor(
                text=[rendered],
                images=[[images[f] for f in files]] if files else None,
                add_special_tokens=False,
                return_tensors="pt",
            )
        )
        prompt = inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]

        def forward(ids: list[int]) -> torch.Tensor:
            padded = {
                key: torch.nn.functional.pad(value, (0, len(ids) - len(prompt)))
                if "token_type" in key
                else value.float()
                if value.is_floating_point()
                else value
                for key, value in inputs.items()
            }
            return model(input_ids=torch.tensor([ids]), use_cache=False, **padded).logits[0]

        flags = [flag for file in files for flag in ("--image", "{model}/" + file)]
        return {
            "args": ["-p", text, *flags],
            "tolerance": resize_slack if files else 2e-3,
            "expect": {"prompt_token_ids": prompt} | greedy(forward, prompt),
        }

    texts = [f"{word} {n}?" for word in ("Picture", "WHAT IS", "describe this one,") for n in range(10)]
    none, one, two = (
        longest(attempt(files, text) for text in texts)
        for files in ([], ["wide.png"], ["tall.png", "wide.png"])
    )
    write_json(folder / "cases.json", [none, one, *with_variants(two)])
