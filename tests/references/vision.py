"""Reference checkpoints of vision-language models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from common import (
    ID,
    MOST_DECODED,
    TEMPLATE,
    Forward,
    Json,
    greedy,
    in_chunks,
    longest,
    make_tokenizer,
    save_random,
    with_scores,
    with_variants,
    write_json,
)
from PIL import Image

QUESTIONS = [f"{word} {n}?" for word in ("Picture", "WHAT IS", "describe this one,") for n in range(10)]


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


@dataclass
class Viewer:
    """Asks a model about the images in its folder."""

    model: hf.PreTrainedModel
    processor: hf.ProcessorMixin
    folder: Path

    def prepare(self, files: list[str], text: str) -> tuple[list[int], Forward]:
        """The prompt's tokens, and the model's logits for them and for any that follow."""
        content = [{"type": "image"} for _ in files] + [{"type": "text", "text": text}]
        rendered = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = dict(
            self.processor(
                text=[rendered],
                images=[[Image.open(self.folder / file) for file in files]] if files else None,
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
            return self.model(input_ids=torch.tensor([ids]), use_cache=False, **padded).logits[0]

        return prompt, forward

    def case(self, files: list[str], tolerance: float) -> Json:
        flags = [flag for file in files for flag in ("--image", "{model}/" + file)]
        attempts = []
        for text in QUESTIONS:
            prompt, forward = self.prepare(files, text)
            expect = {"prompt_token_ids": prompt} | greedy(forward, prompt)
            attempts.append({"args": ["-p", text, *flags], "tolerance": tolerance, "expect": expect})
            if len(expect["token_ids"]) == MOST_DECODED:
                break
        return longest(attempts)

    def resized_cases(self, resize_slack: float = 0.02) -> list[Json]:
        """No image, one and two."""
        smooth_image(90, 50).save(self.folder / "wide.png")
        smooth_image(40, 70).save(self.folder / "tall.png")
        return [
            self.case([], 2e-3),
            self.case(["wide.png"], resize_slack),
            *with_variants(self.case(["tall.png", "wide.png"], resize_slack)),
        ]

    def exact_cases(self, sizes: Sequence[tuple[int, int]]) -> list[Json]:
        """Images that need no resizing get no slack. They are noise, so that a misplaced pixel shows."""
        files = [f"exact{index}.png" for index in range(len(sizes))]
        for file, (width, height) in zip(files, sizes, strict=True):
            pixels = torch.randint(0, 256, (height, width, 3), dtype=torch.uint8)
            Image.fromarray(pixels.numpy()).save(self.folder / file)
            usual, unresized = (
                self.processor(
                    text=[self.processor.image_token],
                    images=[[Image.open(self.folder / file)]],
                    do_resize=resize,
                    return_tensors="pt",
                )["pixel_values"]
                for resize in (True, False)
            )
            assert torch.equal(usual, unresized), f"{width} x {height} is resized"
        case = self.case(files, 2e-3)
        prompt, forward = self.prepare(files, case["args"][1])
        scored = with_scores(case, forward, prompt)
        return [scored, in_chunks(scored)]


def make_vision(name: str, config: Json, folder: Path) -> None:
    processor, token_ids = make_processor(name, config)
    model = save_random(hf.AutoModelForImageTextToText, config | token_ids, folder)
    processor.save_pretrained(folder)
    resize_slack = {"gemma3": 0.005, "fast_vlm": 0.008}.get(name, 0.02)  # few image tokens: tighter
    write_json(folder / "cases.json", Viewer(model, processor, folder).resized_cases(resize_slack))
