"""Prism's packs: Qwen3.5 with ternary weights in a rotated basis, under mlx-vlm's names or mlx-lm's."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf
from common import Json, load, read_json, write_json
from layouts import Tensors, read_tensors, write_tensors
from recipe import Recipe

MODEL_TYPE = "prism_hadamard_qwen35"
GROUP = 128
CODES_IN_A_WORD = 16
# By the schema's version: its name, and the prefixes that take the place of transformers'.
NAMESPACES = {
    1: ("mlx-lm-text", {"model.language_model.": "model.", "lm_head.": "lm_head."}),
    2: (
        "mlx-vlm-qwen3_5",
        {
            "model.language_model.": "language_model.model.",
            "lm_head.": "language_model.lm_head.",
            "model.visual.": "vision_tower.",
        },
    ),
}
STORED_LESS_ONE = ("layernorm.weight", "q_norm.weight", "k_norm.weight", "language_model.norm.weight")
PACK_KEYS = ("schema_version", "tensor_namespace", "gdn_activation_layout", "quantization", "modules")


def sylvester(size: int) -> torch.Tensor:
    """The orthonormal Hadamard matrix."""
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float64)
    return (
        torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), sylvester(size // 2))
        / 2**0.5
    )


def draw_packed(shape: torch.Size) -> Tensors:
    outputs, inputs = shape
    codes = torch.randint(0, 3, (outputs, inputs // CODES_IN_A_WORD, CODES_IN_A_WORD))
    scales = ((1 + torch.rand(outputs, inputs // GROUP) / 2) / inputs**0.5).half()
    words = (codes << 2 * torch.arange(CODES_IN_A_WORD)).sum(-1)
    return {"weight": words.to(torch.uint32), "scales": scales, "biases": -scales}


def plain_matrix(tensors: Tensors, module: str, block: int) -> torch.Tensor:
    """Takes a module's tensors out of `tensors`, and returns the matrix that they stand for."""
    words, scales, biases = (tensors.pop(f"{module}.{part}") for part in ("weight", "scales", "biases"))
    codes = (words.long()[..., None] >> 2 * torch.arange(CODES_IN_A_WORD)) & 3
    rows = (codes.reshape(*scales.shape, GROUP) * scales.double()[..., None] + biases[..., None]).flatten(1)
    if block:
        rows = (rows.unflatten(1, (-1, block)) @ sylvester(block)).flatten(1) * tensors.pop(f"{module}.signs")
    return rows.float()


def renamed(tensors: Tensors, prefixes: dict[str, str]) -> Tensors:
    """Only the tensors that have one of the prefixes."""
    return {
        new + name.removeprefix(old): tensor
        for name, tensor in tensors.items()
        for old, new in prefixes.items()
        if name.startswith(old)
    }


def load_plain(folder: Path, dtype: torch.dtype = torch.float32) -> hf.PreTrainedModel:
    """The pack in `folder` as transformers' Qwen3.5, with its weights rotated back."""
    config = read_json(folder / "config.json")
    prefixes = NAMESPACES[config["schema_version"]][1]
    tensors = renamed(read_tensors(folder), {new: old for old, new in prefixes.items()})
    for module in config["modules"]:
        name = module["path"].replace("model.", "model.language_model.", 1)
        tensors[f"{name}.weight"] = plain_matrix(tensors, name, module["block"])
    for name, tensor in tensors.items():
        if name.endswith(STORED_LESS_ONE):
            tensors[name] = tensor.float() - 1
        elif tensor.ndim > 2:
            tensors[name] = tensor.movedim(-1, 1)
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(shutil.copytree(folder, Path(scratch, "plain")))
        write_tensors(plain, tensors)
        write_json(
            plain / "config.json",
            {key: config[key] for key in config if key not in PACK_KEYS} | {"model_type": "qwen3_5"},
        )
        return load(hf.AutoModelForImageTextToText, plain, dtype)


@dataclass(frozen=True)
class PackRecipe(Recipe):
    schema_version: int = 2
    # Whether the modules of one width have the same signs, so that their products can be joined.
    shares_signs: bool = True
    # The blocks of the modules that have another size than their group's.
    blocks: tuple[tuple[str, int], ...] = ()

    def reload(self, folder: Path, dtype: torch.dtype = torch.float32) -> hf.PreTrainedModel:
        return load_plain(folder, dtype)

    def auto_class(self) -> type:
        return hf.AutoModelForImageTextToText

    def save(self, folder: Path) -> hf.PreTrainedModel:
        super().save(folder)
        tensors: Tensors = {}
        modules: list[Json] = []
        signs: dict[object, torch.Tensor] = {}
        for name, tensor in read_tensors(folder).items():
            module = name.removesuffix(".weight")
            if tensor.ndim == 2 and "visual" not in name and not module.endswith(("in_proj_a", "in_proj_b")):
                block = dict(self.blocks).get(module.rpartition(".")[2], GROUP)
                tensors |= {f"{module}.{part}": array for part, array in draw_packed(tensor.shape).items()}
                if block:
                    drawn = torch.randint(0, 2, tensor.shape[1:]) * 2.0 - 1
                    tensors[f"{module}.signs"] = signs.setdefault(
                        len(drawn) if self.shares_signs else name, drawn
                    ).clone()
                path = module.replace("model.language_model.", "model.")
                modules.append(
                    {"path": path, "block": block, "embedding": "embed" in name, "dtype": "float16"}
                )
            elif tensor.ndim > 2:
                tensors[name] = tensor.movedim(1, -1).half()
            else:
                tensors[name] = (tensor.float() + name.endswith(STORED_LESS_ONE)).half()
        namespace, prefixes = NAMESPACES[self.schema_version]
        write_tensors(folder, renamed(tensors, prefixes))
        pack = {
            "model_type": MODEL_TYPE,
            "schema_version": self.schema_version,
            "tensor_namespace": namespace,
            "gdn_activation_layout": "grouped",
            "quantization": {"bits": 2, "group_size": GROUP, "mode": "affine"},
            "modules": modules,
        }
        for file in folder.glob("config*.json"):
            write_json(file, read_json(file) | pack)
        return load_plain(folder)
