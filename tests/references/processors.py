"""Processors of the families that read an image whole, at its own aspect ratio."""

from typing import Any

import transformers as hf
from common import TEMPLATE, make_tokenizer

# With the token ids that the model's config must carry.
Processor = tuple["hf.ProcessorMixin", dict[str, int]]


def tokenizer_with(*tokens: str, **named: str) -> hf.PreTrainedTokenizerFast:
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": [*tokens, *named.values()]})
    tokenizer._set_model_specific_special_tokens(named)
    return tokenizer


def token_ids(tokenizer: hf.PreTrainedTokenizerFast, names: dict[str, str]) -> dict[str, int]:
    return {f"{key}_token_id": tokenizer.convert_tokens_to_ids(token) for key, token in names.items()}


def qwen(least: int = 1024, most: int = 4096, family: str = "Qwen3VL", **options: Any) -> Processor:
    """`least` and `most` count pixels. `family` begins the name of transformers' class."""
    names = {
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
    }
    text = tokenizer_with(*names.values())
    usual = {"patch_size": 8, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pixels = hf.Qwen2VLImageProcessor(size={"shortest_edge": least, "longest_edge": most}, **usual | options)
    template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    video = hf.Qwen3VLVideoProcessor() if family == "Qwen3VL" else hf.Qwen2VLVideoProcessor()
    return getattr(hf, family + "Processor")(pixels, text, video, template), token_ids(text, names)


def glm(family: str, **options: Any) -> Processor:
    """`family` begins the names of transformers' classes."""
    names = {
        "image_start": "<|begin_of_image|>",
        "image": "<|image|>",
        "image_end": "<|end_of_image|>",
        "video_start": "<|begin_of_video|>",
        "video": "<|video|>",
        "video_end": "<|end_of_video|>",
    }
    text = tokenizer_with(*names.values())
    pixels, video, whole = (getattr(hf, f"{family}{part}Processor") for part in ("Image", "Video", ""))
    template = TEMPLATE.replace("IMAGE", "<|begin_of_image|><|image|><|end_of_image|>")
    return whole(pixels(**options), text, video(), template), token_ids(text, names)


def pixtral(longest_edge: int = 64, patch: int = 8, merge: int = 2, **options: Any) -> Processor:
    text = tokenizer_with("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    pixels = hf.PixtralImageProcessor(size={"longest_edge": longest_edge}, patch_size=patch, **options)
    processor = hf.PixtralProcessor(pixels, text, patch, merge, TEMPLATE.replace("IMAGE", "[IMG]"))
    return processor, {"image_token_index": text.convert_tokens_to_ids("[IMG]")}


def gemma4(family: str = "Gemma4", patch: int = 4, tokens: int = 70, **options: Any) -> Processor:
    """`family` begins the names of transformers' classes."""
    names = {
        "boi": "<|image>",
        "eoi": "<image|>",
        "image": "<|image|>",
        "boa": "<|audio>",
        "audio": "<|audio|>",
    }
    text = tokenizer_with("<|video|>", eoa_token="<audio|>", **{f"{k}_token": v for k, v in names.items()})
    sound, pixels, video, whole = (
        getattr(hf, family + part)
        for part in ("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor")
    )
    processor = whole(
        sound(),
        pixels(patch_size=patch, max_soft_tokens=tokens, **options),
        text,
        video(),
        TEMPLATE.replace("IMAGE", names["image"]),
        image_seq_length=tokens,
    )
    return processor, token_ids(text, names | {"video": "<|video|>"})
