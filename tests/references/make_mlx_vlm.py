#!/usr/bin/env python3
"""Convert the tiny vision checkpoints with mlx-vlm, and record what each conversion must give.

    make_mlx_vlm.py CHECKPOINTS OUT_DIR --mlx-python PYTHON [NAME ...]

Writes OUT_DIR/NAME-mlxvlm. Expected values come from transformers in float32, on the conversion's
dequantised weights. PYTHON is an interpreter that has mlx-vlm.
Needs: torch, torchvision, transformers 5, timm, pillow.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers as hf
from common import Json, greedy, longest, write_json
from PIL import Image
from safetensors.torch import load_file, save_file

Weights = dict[str, "torch.Tensor"]
Renames = Sequence[tuple[str, str]]

IMAGES = ["tall.png", "wide.png"]
# mlx-vlm now leaves towers alone, but many conversions on the Hub date from when it did not.
QUANTIZED_TOWERS = {"llava", "llama4", "qwen3_vl", "gemma4", "gemma4_unified", "mistral3"}

NESTED_TOWER = [("vision_tower.", "vision_tower.vision_model.")]
APPLE = [
    ("model.language_model", "model"),
    ("multi_modal_projector.linear_1", "mm_projector.0"),
    ("multi_modal_projector.linear_2", "mm_projector.2"),
    ("timm_model", "vision_tower.model"),
    ("stem.", "patch_embed."),
    ("stages.0.blocks", "network.0"),
    ("stages.1.downsample", "network.1"),
    ("stages.1.blocks", "network.2"),
    ("stages.2.downsample", "network.3"),
    ("stages.2.blocks", "network.4"),
    ("stages.3.downsample", "network.5"),
    ("stages.3.pos_emb", "network.6"),
    ("stages.3.blocks", "network.7"),
    ("stages.4.downsample", "network.8"),
    ("stages.4.pos_emb", "network.9"),
    ("stages.4.blocks", "network.10"),
    ("mlp.conv", "convffn.conv"),
    ("mlp.fc", "convffn.fc"),
    (".gamma", ""),
    ("proj.0.reparam_conv", "proj.0.lkb_reparam"),
    ("final_conv", "conv_exp"),
    ("se.fc1", "se.reduce"),
    ("se.fc2", "se.expand"),
]
# From the names that transformers saves to those on the Hub, which mlx-vlm expects.
PUBLISHED: dict[str, Renames] = {
    "llava": NESTED_TOWER,
    "llava_next": NESTED_TOWER,
    "gemma3": NESTED_TOWER,
    "fast_vlm": APPLE,
}

QWEN = [
    ("model.language_model", "language_model.model"),
    ("model.visual", "vision_tower"),
    ("lm_head", "language_model.lm_head"),
    (".experts.", ".switch_mlp."),
]
GEMMA4 = [
    ("model.language_model", "language_model.model"),
    ("model.vision_", "vision_"),
    ("model.embed_vision", "embed_vision"),
    (".experts.", ".experts.switch_glu."),
]
# From the names on the Hub to those that mlx-vlm writes.
CONVERTED: dict[str, Renames] = {
    "llava": [],
    "llava_next": [],
    "gemma3": [],
    "idefics3": [("lm_head", "language_model.lm_head"), ("model.text_model", "language_model")]
    + [("model.vision_model", "vision_model"), ("model.connector", "connector")],
    "llama4": [],
    "fast_vlm": [
        ("model.vision_tower.vision_tower.model", "vision_tower.vision_model"),
        ("patch_embed", "patch_embed.blocks"),
        ("model.mm_projector", "mm_projector"),
        *((f"model.{part}", f"language_model.model.{part}") for part in ("embed_tokens", "layers", "norm")),
    ],
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "qwen3_vl": QWEN,
    "qwen3_vl_moe": QWEN,
    "gemma4": GEMMA4,
    "gemma4-moe": GEMMA4,
    "gemma4_unified": GEMMA4,
    "mistral3": NESTED_TOWER,
}
APPLE_HEAD = "model.vision_tower.vision_tower.model.head.proj"


def read_json(path: Path) -> Json:
    return json.loads(path.read_text())


def renamed(key: str, renames: Renames) -> str:
    for old, new in renames:
        key = key.replace(old, new)
    return key


def write_checkpoint(source: Path, folder: Path, config: Json, weights: Weights) -> None:
    """SOURCE's tokenizer and processor, with another config and other weights."""
    folder.mkdir()
    for file in source.iterdir():
        if file.name not in ("config.v5.json", "cases.json"):
            shutil.copyfile(file, folder / file.name)
    write_json(folder / "config.json", config)
    tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def restrict(name: str, config: Json, weights: Weights) -> None:
    """Remove what mlx-vlm's LLaVA decoders lack. This changes the model, for the reference too."""
    text = config["text_config"]
    if name == "llava":
        del text["rope_scaling"]  # only linear scaling is accepted
    if name == "llava_next":
        narrowing = text.pop("head_dim") * text["num_attention_heads"] // text["hidden_size"]
        for key, tensor in weights.items():
            if key.startswith("language_model") and ".self_attn." in key:
                weights[key] = tensor.chunk(narrowing, 1 if "o_proj" in key else 0)[0]


def publish(name: str, source: Path, folder: Path) -> None:
    """Copy SOURCE, spelled as such models are on the Hub."""
    config = read_json(source / "config.json")
    text, vision = config["text_config"], config["vision_config"]
    weights = load_file(source / "model.safetensors")
    weights = {renamed(key, PUBLISHED.get(name, [])): tensor for key, tensor in weights.items()}
    if name == "gemma3":
        text["mm_tokens_per_image"] = config["mm_tokens_per_image"]  # mlx-vlm reads it only there
    elif name == "llama4":
        vision |= {"initializer_range": 0.02, "norm_eps": 1e-5, "num_channels": 3, "projector_dropout": 0.0}
        vision |= {"vision_feature_layer": -1, "vision_feature_select_strategy": "default"}
    elif name == "qwen3_vl_moe":
        text |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
    elif name == "gemma4_unified":
        vision["model_patch_size"] = vision["patch_size"] * vision["pooling_kernel_size"]
    elif name == "fast_vlm":
        config = text | {
            "architectures": ["LlavaQwen2ForCausalLM"],
            "model_type": "llava_qwen2",
            "image_aspect_ratio": "pad",
            "mm_hidden_size": vision["hidden_size"],
            "mm_projector_type": "mlp2x_gelu",
            "mm_vision_tower": "mobileclip_l_1024",
        }
        # MobileCLIP's head, which Apple ships and the model never uses.
        weights[APPLE_HEAD] = torch.zeros(vision["hidden_size"], 768, dtype=torch.bfloat16)
    write_checkpoint(source, folder, config, weights)
    if name in ("fast_vlm", "llama4"):  # mlx-vlm reads their image settings only from the older file
        settings = folder / "processor_config.json"
        write_json(folder / "preprocessor_config.json", read_json(settings)["image_processor"])
        settings.unlink()


def dequantized(folder: Path) -> Weights:
    weights = load_file(folder / "model.safetensors")
    default = read_json(folder / "config.json")["quantization"]
    for module in [key.removesuffix(".scales") for key in weights if key.endswith(".scales")]:
        bits = default.get(module, default)["bits"]
        scales, biases = (weights.pop(f"{module}.{part}").float()[..., None] for part in ("scales", "biases"))
        packed = weights[f"{module}.weight"].view(torch.uint8)
        codes = packed[..., None] >> torch.arange(0, 8, bits) & (1 << bits) - 1
        weights[f"{module}.weight"] = (codes.reshape(*scales.shape[:-1], -1) * scales + biases).flatten(-2)
    return {key: tensor.float() for key, tensor in weights.items()}


def take(name: str, key: str, converted: Weights) -> torch.Tensor:
    """Remove from CONVERTED the tensor that transformers calls KEY, and lay it out as transformers does."""
    path = renamed(key, [*PUBLISHED.get(name, []), *CONVERTED[name]])
    if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        prefix, _, stack = path.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        tensor = torch.cat([converted.pop(f"{prefix}.{part}.weight") for part in parts], 1)
        return tensor.mT if name in ("llama4", "qwen3_vl_moe") else tensor
    tensor = converted.pop(path)
    if tensor.ndim > 3 or "conv1d" in key:
        return tensor.movedim(-1, 1)
    if key.endswith(".gamma"):
        return tensor.movedim(-1, 0)
    text_norm = "language_model" in key and key.endswith("norm.weight")
    if name.startswith("qwen3_5") and text_norm and "linear_attn" not in key:
        return tensor - 1
    return tensor


def read_back(name: str, original: Weights, folder: Path) -> Weights:
    """The conversion's values under the original's names."""
    converted = dequantized(folder)
    weights = {}
    for key, tensor in original.items():
        weights[key] = take(name, key, converted) if tensor.is_floating_point() else tensor
        # 4 bits cost about a tenth of the norm; a tensor in the wrong place or order costs all of it.
        assert (weights[key] - tensor).float().norm() <= 0.15 * tensor.float().norm(), key
    if name == "gemma3":
        head = converted.pop("language_model.lm_head.weight")
        assert torch.equal(head, weights["language_model.model.embed_tokens.weight"])
    converted.pop(renamed(APPLE_HEAD, CONVERTED[name]), None)
    assert not converted, list(converted)
    return weights


def on_black_square(image: Image.Image) -> Image.Image:
    side = max(image.size)
    square = Image.new("RGB", (side, side))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def make_case(folder: Path, choices: list[list[str]], tolerance: float, pads: bool) -> Json:
    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()

    def attempt(files: list[str], text: str) -> Json:
        images: list[Image.Image] = [Image.open(folder / file) for file in files]
        if pads:
            images = [on_black_square(image) for image in images]
        content = [{"type": "image"} for _ in files] + [{"type": "text", "text": text}]
        rendered = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(
            text=[rendered], images=[images] if files else None, add_special_tokens=False, return_tensors="pt"
        ).to(torch.float32)
        prompt = inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]

        def forward(ids: list[int]) -> torch.Tensor:
            padding = (0, len(ids) - len(prompt))
            rest = {
                key: torch.nn.functional.pad(value, padding) if "token_type" in key else value
                for key, value in inputs.items()
            }
            return model(input_ids=torch.tensor([ids]), use_cache=False, **rest).logits[0]

        flags = [flag for file in files for flag in ("--image", "{model}/" + file)]
        return {
            "args": ["-p", text, *flags],
            "tolerance": tolerance,
            "expect": {"prompt_token_ids": prompt} | greedy(forward, prompt),
        }

    texts = [f"{word} {n}?" for word in ("Picture", "WHAT IS", "describe this one,") for n in range(10)]
    return longest(attempt(files, text) for files in choices for text in texts)


def make(source: Path, folder: Path, mlx_python: str, scratch: Path) -> list[Json]:
    name = source.name
    config, weights = read_json(source / "config.json"), load_file(source / "model.safetensors")
    restrict(name, config, weights)
    write_checkpoint(source, scratch / "original", config, weights)
    publish(name, scratch / "original", scratch / "published")

    flags = ["--quantize-tower"] if name in QUANTIZED_TOWERS else []
    if name == "fast_vlm":
        flags += ["--fastvit", json.dumps(config["vision_config"]["model_args"])]
    converter = Path(__file__).with_name("make_mlx_vlm_convert.py")
    subprocess.run([mlx_python, converter, scratch / "published", folder, *flags], check=True)
    (folder / "README.md").unlink()
    for file in IMAGES:
        shutil.copyfile(source / file, folder / file)

    write_checkpoint(source, scratch / "reference", config, read_back(name, weights, folder))
    tolerances = {
        "--image" in case["args"]: case["tolerance"]
        for case in json.loads((source / "cases.json").read_text())
    }
    reference, pads = scratch / "reference", name == "fast_vlm"
    cases = [
        make_case(reference, [[]], tolerances[False], pads),
        make_case(reference, [IMAGES, IMAGES[::-1], IMAGES[1:]], tolerances[True], pads),
    ]
    write_json(folder / "cases.json", cases)
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoints", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--mlx-python", required=True)
    args = parser.parse_intermixed_args()
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in args.names or CONVERTED:
        folder = args.out / f"{name}-mlxvlm"
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            cases = make(args.checkpoints / name, folder, args.mlx_python, Path(scratch))
        print(name, [len(case["expect"]["token_ids"]) for case in cases])


if __name__ == "__main__":
    main()
