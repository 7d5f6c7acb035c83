"""Rewrite a saved checkpoint as its publisher lays it out, without changing what it computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers as hf
from common import Json, read_json, write_json
from safetensors.torch import load_file, save_file

Tensors = dict[str, "torch.Tensor"]


def read_tensors(folder: Path) -> Tensors:
    """Copies, which outlive the file's mapping."""
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_tensors(folder: Path, tensors: Tensors) -> None:
    file = folder / "model.safetensors"
    file.unlink()  # a loaded model may still map it
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})


@contextmanager
def editing_tensors(folder: Path) -> Iterator[Tensors]:
    tensors = read_tensors(folder)
    yield tensors
    write_tensors(folder, tensors)


@contextmanager
def editing_json(file: Path) -> Iterator[Json]:
    value = read_json(file)
    yield value
    write_json(file, value)


def declare_quantization(folder: Path, quantization: Json) -> None:
    for file in folder.glob("config*.json"):
        with editing_json(file) as config:
            config["quantization_config"] = quantization


def stack_experts(folder: Path) -> None:
    """`[E, 2I, H]`, where transformers saves one tensor for each expert."""
    loaded = hf.AutoModelForImageTextToText.from_pretrained(folder).state_dict()
    others = {name: tensor for name, tensor in read_tensors(folder).items() if ".experts." not in name}
    write_tensors(folder, others | {name: stack for name, stack in loaded.items() if ".experts." in name})


def transpose_experts(folder: Path) -> None:
    """`[E, H, 2I]`, as Qwen3-VL is published. transformers misreads that where 2I equals H."""
    with editing_tensors(folder) as tensors:
        tensors |= {name: stack.transpose(1, 2) for name, stack in tensors.items() if ".experts." in name}
