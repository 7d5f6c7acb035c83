#!/usr/bin/env python3
"""Record what transformers computes from video and audio, in float32.

    make_media.py FIXTURES_DIR [PART ...]

The parts are `files`, `checkpoints`, `cases`, `frames` and `real`. Needs also: av, num2words.
"""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
import wave
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from common import (
    MOST_DECODED,
    TEMPLATE,
    Forward,
    Json,
    greedy,
    in_chunks,
    load,
    longest,
    make_tokenizer,
    read_json,
    save_random,
    with_scores,
    write_json,
)
from PIL import Image
from processors import gemma4, qwen, tokenizer_with
from recipe import around_defaults
from recipes.gemma4 import OTHER, OTHER_TOWER, with_tower
from recipes.parts import UNTIED
from text import cases_without_images
from transformers.video_utils import VideoMetadata, load_video
from vision import QUESTIONS

TOLERANCE = 2e-3
RATE = 16000
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
KINDS = {".png": "image", ".mp4": "video", ".mov": "video", ".wav": "audio"}
QWEN_MARKERS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
GEMMA_MARKERS = {kind: f"<|{kind}|>" for kind in ("image", "video", "audio")}


def template_with(markers: dict[str, str]) -> str:
    branches = "{% elif ".join(f"c.type == '{kind}' %}}{marker}" for kind, marker in markers.items())
    return TEMPLATE.replace("c.type == 'image' %}IMAGE", branches)


def ffmpeg(*arguments: str | Path, frames: bytes = b"") -> None:
    subprocess.run(["ffmpeg", "-v", "error", "-y", *arguments], input=frames, check=True)


def make_files(fixtures: Path) -> None:
    """A clip in RGB, which every decoder gives the same pixels of, and two recordings at 16 kHz."""
    folder = fixtures / "media"
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    coarse = random.integers(0, 256, (23, 3, 4, 3), dtype=np.uint8)
    frames = b"".join(Image.fromarray(frame).resize((48, 32), Image.BICUBIC).tobytes() for frame in coarse)
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "48x32", "-r", "9/2", "-i", "-"]
    ffmpeg(*source, "-c:v", "libx264rgb", "-crf", "26", "-bitexact", folder / "clip.mp4", frames=frames)
    for name, length in (("chirp", 21011), ("click", 333)):
        time = np.arange(length) / RATE
        sound = 0.3 * np.sin(2 * np.pi * (200 + 2500 * time) * time) * np.cos(9 * time)
        sound += 0.05 * random.standard_normal(length) * np.cos(23 * time) ** 2
        with wave.open(str(folder / f"{name}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, length, "NONE", ""))
            file.writeframes((sound * 32767).astype("<i2").tobytes())


def read_sound(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def prepare(
    model: hf.PreTrainedModel, processor: Any, files: Sequence[Path], text: str, **options: Any
) -> tuple[list[int], Forward]:
    """The prompt's tokens, and the model's logits for them and for any that follow."""
    content = [{"type": KINDS[file.suffix]} for file in files] + [{"type": "text", "text": text}]
    template = options.pop("template", processor.chat_template)
    rendered = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
    )
    paths = {kind: [file for file in files if KINDS[file.suffix] == kind] for kind in KINDS.values()}
    media: Json = {}
    if paths["image"]:
        media["images"] = [[Image.open(path) for path in paths["image"]]]
    if paths["video"]:
        videos = [load_video(str(path), backend="pyav") for path in paths["video"]]
        media |= {"videos": [frames for frames, _ in videos], "video_metadata": [data for _, data in videos]}
    if paths["audio"]:
        media["audio"] = [read_sound(path) for path in paths["audio"]]
    inputs = dict(
        processor(text=[rendered], add_special_tokens=False, return_tensors="pt", **media, **options)
    )
    prompt = inputs.pop("input_ids")[0].tolist()
    for unused in ("attention_mask", "video_metadata", "num_audio_tokens"):
        inputs.pop(unused, None)
    for key in inputs.keys() & {"pixel_values", "pixel_values_videos", "input_features"}:
        inputs[key] = inputs[key].to(model.dtype)

    def forward(ids: list[int]) -> torch.Tensor:
        padding = (0, len(ids) - len(prompt))
        padded = {
            key: torch.nn.functional.pad(value, padding) if "token_type" in key else value
            for key, value in inputs.items()
        }
        return model(input_ids=torch.tensor([ids]), use_cache=False, **padded).logits[0]

    return prompt, forward


def make_case(
    model: hf.PreTrainedModel, processor: Any, folder: Path, files: list[str], **options: Any
) -> Json:
    """`files` are named from `folder`, which the test fills in for `{model}`."""
    flags = [flag for file in files for flag in (f"--{KINDS[Path(file).suffix]}", "{model}/" + file)]
    attempts = []
    for text in QUESTIONS:
        prompt, forward = prepare(model, processor, [folder / file for file in files], text, **options)
        expect = {"prompt_token_ids": prompt} | greedy(forward, prompt)
        case = {"args": ["-p", text, *flags], "tolerance": TOLERANCE, "expect": expect}
        attempts.append(with_scores(case, forward, prompt))
        if len(expect["token_ids"]) >= MOST_DECODED // 2:
            break
    return longest(attempts)


def gemma4_with_audio() -> tuple[Any, Json, Any]:
    processor, token_ids = gemma4(patch=3, pooling_kernel_size=2)
    processor.chat_template = template_with(GEMMA_MARKERS)
    tower = {
        "model_type": "gemma4_audio",
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "subsampling_conv_channels": [128, 2],
        "output_proj_dims": 24,
        "attention_logit_cap": 3.0,
        "rms_norm_eps": 0.01,
    }
    config = with_tower(OTHER, OTHER_TOWER | {"num_hidden_layers": 1}) | UNTIED | {"audio_config": tower}
    return hf.AutoModelForImageTextToText, config | token_ids, processor


def qwen3_asr() -> tuple[Any, Json, Any]:
    names = {"audio_bos": "<|audio_start|>", "audio": "<|audio_pad|>", "audio_eos": "<|audio_end|>"}
    tokenizer = tokenizer_with(**{f"{key}_token": token for key, token in names.items()})
    template = template_with({"audio": "".join(names.values())})
    config = {
        "model_type": "qwen3_asr",
        "audio_token_id": tokenizer.convert_tokens_to_ids(names["audio"]),
        "eos_token_id": 2,
        "pad_token_id": 0,
        # A window is one chunk here, so that a second and a third of sound has two.
        "audio_config": {
            "d_model": 16,
            "encoder_layers": 2,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 24,
            "downsample_hidden_size": 6,
            "output_dim": 32,
            "n_window_infer": 100,
        },
        "text_config": {
            "model_type": "qwen3",
            "vocab_size": 320,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "max_position_embeddings": 512,
            "tie_word_embeddings": True,
        },
    }
    processor = hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(), tokenizer, template)
    return hf.AutoModelForMultimodalLM, config, processor


def make_checkpoints(fixtures: Path) -> None:
    for name, describe in (("gemma4-audio", gemma4_with_audio), ("qwen3_asr", qwen3_asr)):
        folder = fixtures / "checkpoints" / name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(0)
        auto, config, processor = describe()
        model = save_random(auto, config, folder, around_defaults)
        processor.save_pretrained(folder)
        heard = make_case(model, processor, folder, ["../../media/chirp.wav"])
        cases = [*cases_without_images(model, 40)[:1], heard, in_chunks(heard) | {"config": "config.v5.json"}]
        write_json(folder / "cases.json", cases)


def qwen_case(checkpoint: str, files: Sequence[str] = ("clip.mp4",), patch: int = 8, **video: Any) -> Json:
    usual = {"patch_size": patch, "size": {"shortest_edge": 1024, "longest_edge": 16384}}
    edits = [["processor_config.json", "video_processor", usual | video]]
    return {"checkpoint": checkpoint, "files": files, "markers": QWEN_MARKERS, "edits": edits}


def gemma_case(checkpoint: str, files: Sequence[str], *edits: tuple[str, str, Json]) -> Json:
    return {"checkpoint": checkpoint, "files": files, "markers": GEMMA_MARKERS, "edits": edits}


def gemma_video(**settings: Any) -> tuple[str, str, Json]:
    return "processor_config.json", "video_processor", {"num_frames": 2, "patch_size": 4} | settings


def extractor(**settings: Any) -> tuple[str, str, Json]:
    return "processor_config.json", "feature_extractor", settings


SMOLVLM_SETTINGS = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
# Each edit sets fields of a file, or of one of its sections. The tiny checkpoints' own settings for
# video are those of real models.
CASES: list[Json] = [
    qwen_case("qwen2_vl", patch=4, size={"shortest_edge": 256, "longest_edge": 512}),
    qwen_case(
        "qwen2_5_vl", ["../checkpoints/qwen2_5_vl/exact0.png", "clip.mp4"], 4, do_sample_frames=True, fps=2
    ),
    qwen_case("qwen3_vl", ["clip.mp4", "clip.mp4"], fps=1),
    qwen_case("qwen3_vl_moe", size={"shortest_edge": 1024, "longest_edge": 8192}, fps=1),
    qwen_case("qwen3_5", fps=1),
    qwen_case("qwen3_5_moe", fps=1),
    qwen_case("qwen4_exp", patch=4, fps=1),
    gemma_case("gemma4", ["clip.mp4"], gemma_video()),
    gemma_case("gemma4_unified", ["clip.mp4"], gemma_video()),
    gemma_case("gemma4-audio", ["clip.mp4", "chirp.wav"], gemma_video(patch_size=3, pooling_kernel_size=2)),
    gemma_case(
        "gemma4-audio",
        ["click.wav", "chirp.wav"],
        extractor(fft_overdrive=True, min_frequency=125.0, input_scale_factor=2.0, per_bin_mean=[-1.0] * 128),
        (
            "config.json",
            "audio_config",
            {"attention_chunk_size": 2, "attention_context_left": 5, "attention_context_right": 3},
        ),
    ),
    gemma_case("gemma4_unified-other", ["click.wav"], extractor(audio_samples_per_token=8, feature_size=8)),
    {
        "checkpoint": "qwen3_asr",
        "files": ["chirp.wav"],
        "edits": [["config.json", "audio_config", {"n_window_infer": 800}]],
    },
    {"checkpoint": "qwen3_asr", "files": ["click.wav"], "edits": []},
    {
        "checkpoint": "idefics3",
        "files": ["clip.mp4"],
        "edits": [
            ["config.json", "", {"model_type": "smolvlm"}],
            ["processor_config.json", "", {"processor_class": "SmolVLMProcessor"}],
            ["processor_config.json", "image_processor", {"image_processor_type": "SmolVLMImageProcessor"}],
            [
                "processor_config.json",
                "video_processor",
                SMOLVLM_SETTINGS
                | {
                    "video_processor_type": "SmolVLMVideoProcessor",
                    "video_sampling": {"fps": 1, "max_frames": 3, "video_size": {"longest_edge": 32}},
                },
            ],
        ],
        # As in the real model, only transformers' own template knows video, and it always samples.
        "options": {"template": template_with({"video": "<video>"}), "do_sample_frames": True},
    },
]


def make_cases(fixtures: Path) -> None:
    """Cases for copies of the tiny checkpoints, whose settings and templates are edited.

    `rounding` is the upper quartile of transformers' own errors in bfloat16.
    """
    cases = []
    for spec in CASES:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            shutil.copytree(fixtures / "checkpoints" / spec["checkpoint"], folder, dirs_exist_ok=True)
            for file, section, fields in spec["edits"]:
                content = read_json(folder / file)
                (content.setdefault(section, {}) if section else content).update(fields)
                write_json(folder / file, content)
            template = template_with(spec["markers"]) if "markers" in spec else None
            if template:
                (folder / "chat_template.jinja").write_text(template)
            is_asr = spec["checkpoint"] == "qwen3_asr"
            auto = hf.AutoModelForMultimodalLM if is_asr else hf.AutoModelForImageTextToText
            processor, options = hf.AutoProcessor.from_pretrained(folder), spec.get("options", {})
            case = make_case(load(auto, folder), processor, fixtures / "media", spec["files"], **options)
            files = [fixtures / "media" / file for file in spec["files"]]
            rounded = load(auto, folder, torch.bfloat16)
            prompt, forward = prepare(rounded, processor, files, case["args"][1], **options)
            scores = forward(prompt).float().log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
            errors = scores - torch.tensor(case["expect"]["prompt_logprobs"][1:])
            case["rounding"] = round(float(errors.abs().quantile(0.75)), 5)
        cases.append({"checkpoint": spec["checkpoint"], "edits": spec["edits"], "template": template} | case)
    write_json(fixtures / "media" / "cases.json", cases)


# The frames, the frames a second, the width and the height.
VIDEOS = [
    (7, 30.0, 320, 240),
    (45, 25.0, 176, 144),
    (100, 10.0, 20, 300),
    (301, 30000 / 1001, 1280, 720),
    (1999, 24.0, 1080, 1920),
    (5405, 60.0, 640, 360),
    (111_111, 30.0, 854, 480),
]


def checksum(text: str) -> int:
    return functools.reduce(lambda total, byte: (total * 257 + byte) % 1_000_000_007, text.encode(), 0)


def frames_of(processor: Any, video: tuple[int, float, int, int], **options: Any) -> Json:
    """The frames that `processor` chooses, and its text with each run of placeholders as a count."""
    count, fps, width, height = video
    metadata = VideoMetadata(count, fps, width, height, count / fps)
    sampler = processor.video_processor
    indices = list(range(count))
    if "fps" in options or sampler.do_sample_frames:
        indices = [int(at) for at in sampler.sample_frames(metadata, fps=options.pop("fps", None))]
    metadata.frames_indices = list(indices)
    frames = torch.empty(len(indices), 3, height, width, dtype=torch.uint8, device="meta")
    inputs = (
        {} if "SmolVLM" in type(sampler).__name__ else sampler([frames], do_sample_frames=False, **options)
    )
    tensors = {
        key: torch.tensor(value) if isinstance(value, list) else value for key, value in inputs.items()
    }
    text = processor.replace_video_token(tensors | {"video_metadata": [metadata]}, 0)
    text = re.sub(r"(<\|video_pad\|>|<\|video\|>|<image>)+", lambda run: f"[{run[0].count('<')}]", text)
    if "Qwen2" in type(sampler).__name__:
        text = f"<|vision_start|>{text}<|vision_end|>"
    merged = getattr(sampler, "temporal_patch_size", 1)
    indices += indices[-1:] * (-len(indices) % merged)
    sums = {"frames": checksum(str(indices)), "text": checksum(text)}
    return {"video": video, "count": len(indices), "ending": text[-40:], "checksums": sums}


def make_frames(fixtures: Path) -> None:
    """What settings like real models' make of videos of every length. No pixel is computed."""
    large = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}
    by_second = {"video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 224}}}
    smolvlm = hf.SmolVLMProcessor(
        hf.SmolVLMImageProcessor(), make_tokenizer(), hf.SmolVLMVideoProcessor(), 49
    )
    qwen2, qwen3 = (qwen(family=family)[0] for family in ("Qwen2VL", "Qwen3VL"))
    families: list[tuple[str, Any, Json, Any, Json]] = [
        ("qwen3_vl", qwen3, {}, VIDEOS, {}),
        ("qwen3_vl", qwen3, large, VIDEOS, {}),
        ("qwen3_vl", qwen3, large | {"cap_pixels_per_frame": True, "fps": 0.7}, VIDEOS, {}),
        ("qwen2_vl", qwen2, {"do_sample_frames": True, "num_frames": 5}, VIDEOS, {}),
        ("qwen2_vl", qwen2, {}, VIDEOS[:3], {}),
        # We sample a long video as Qwen's own tools do, where transformers would take every frame.
        ("qwen2_vl", qwen2, {}, VIDEOS[3:], {"fps": 2, "cap_pixels_per_frame": True}),
        # transformers refuses a video of fewer than 32 frames.
        ("gemma4", gemma4()[0], {}, VIDEOS[1:], {}),
        ("smolvlm", smolvlm, by_second, VIDEOS, {"fps": 1}),
    ]
    records = []
    for model_type, processor, settings, videos, options in families:
        processor.video_processor = type(processor.video_processor)(**deepcopy(settings))
        chosen = [frames_of(processor, video, **options) for video in videos]
        records.append({"model_type": model_type, "settings": settings, "videos": chosen})
    write_json(fixtures / "media" / "frames.json", records)


def make_real(fixtures: Path) -> None:
    """The real SmolVLM2 on a pan over the cat, which the test has ffmpeg make again."""
    model = load(hf.AutoModelForImageTextToText, Path(SMOLVLM2))
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM2)
    pan = ["-vf", "crop=240:180:n*12:40", "-frames:v", "12", "-pix_fmt", "rgb24", "-c:v", "png"]
    question = "What animal is in this video?"
    with tempfile.TemporaryDirectory() as temporary:
        clip = Path(temporary) / "pan.mov"
        ffmpeg("-loop", "1", "-framerate", "6", "-i", fixtures / "cat.png", *pan, clip)
        template = sys.modules[type(processor).__module__].DEFAULT_CHAT_TEMPLATE
        prompt, forward = prepare(
            model, processor, [clip], question, template=template, do_sample_frames=True
        )
    tokens: list[int] = []
    logprobs = []
    while len(tokens) < 8:
        best, token = forward(prompt + tokens)[-1].log_softmax(-1).max(-1)
        tokens.append(int(token))
        logprobs.append(round(float(best), 5))
    answer = {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs}
    write_json(fixtures / "media" / "smolvlm2.json", {"ffmpeg": pan, "question": question} | answer)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for part in sys.argv[2:] or ["files", "checkpoints", "cases", "frames", "real"]:
        globals()[f"make_{part}"](Path(sys.argv[1]))
