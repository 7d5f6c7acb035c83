#!/usr/bin/env python3
"""Write tiny checkpoints in FP8, as their publishers store them, with the results they must give.

    make_fp8.py OUT_DIR [NAME ...]

Results are transformers' in float32, from the exact products of the weights and their scales.
Activations are not quantised.
"""

import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from common import Json, load, write_json
from layouts import Tensors, declare_quantization, read_tensors, transpose_experts, write_tensors
from processors import qwen
from recipe import Recipe
from recipes import deepseek_v4, minimax, mistral3, qwen3_vl
from recipes.parts import TIED
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

FP8 = torch.float8_e4m3fn
ROW = (1, 1 << 20)
# The text layers' projections. Routers, embeddings, the head and the tower stay as they are.
QUANTISED = re.compile(r"model\.(language_model\.)?layers\..*(_proj|_proj\.weight|\.w[123]\.weight)")


@dataclass(frozen=True)
class Original:
    recipe: Recipe
    # Rows and columns that share a scale. With none, a whole tensor does, and activations have scales too.
    block: tuple[int, int] | None
    kept_dense: list[str]

    @property
    def is_compressed(self) -> bool:
        """Scales by the row come in the compressed-tensors format, as GLM's do."""
        return self.block == ROW

    def quantization(self) -> Json:
        if self.is_compressed:
            weights = {"num_bits": 8, "type": "float", "strategy": "channel", "block_structure": None}
            return {
                "quant_method": "compressed-tensors",
                "format": "float-quantized",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
                "ignore": self.kept_dense,
            }
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic" if self.block else "static",
            "weight_block_size": self.block,
            "modules_to_not_convert": self.kept_dense,
        }


def draw_scales(weight: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Each leaves its own headroom, so that taking a neighbour's shows."""
    return weight.abs().max() / torch.finfo(FP8).max * (1.1 + 7 * torch.rand(shape))


def quantise(
    weight: torch.Tensor, block: tuple[int, int] | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, their scales, and the values that they stand for."""
    if block:
        *experts, rows, columns = weight.shape
        row, column = torch.arange(rows) // block[0], torch.arange(columns) // block[1]
        scales = draw_scales(weight, (*experts, int(row[-1]) + 1, int(column[-1]) + 1))
        spread = scales[..., row[:, None], column]
    else:
        scales = draw_scales(weight, ()).bfloat16()
        spread = scales.float()
    codes = (weight / spread).to(FP8)
    return codes, scales, codes.float() * spread


def make(original: Original, folder: Path) -> None:
    recipe = original.recipe
    recipe.save(folder)
    exact = read_tensors(folder)
    stored: Tensors = dict(exact)
    scale = "_scale" if original.is_compressed else "_scale_inv"
    for name in sorted(filter(QUANTISED.fullmatch, exact)):
        stored[name], stored[name + scale], exact[name] = quantise(exact[name].float(), original.block)
        if not original.block:
            stored[name.removesuffix("weight") + "activation_scale"] = (
                0.01 + 0.05 * torch.rand(())
            ).bfloat16()
    write_tensors(folder, exact)
    cases = recipe.cases(load(recipe.auto_class(), folder), folder)
    write_json(folder / "cases.json", [case for case in cases if "config" not in case])
    (folder / "config.v5.json").unlink()
    write_tensors(folder, stored)
    declare_quantization(folder, original.quantization())
    for edit in recipe.edits:
        edit(folder)


def make_deepseek_v4(folder: Path) -> None:
    """Its scales are powers of two, and its routed experts are in FP4. transformers gives their values."""
    config = deepseek_v4.V4 | TIED | {"num_hidden_layers": 1, "compress_ratios": [0], "expert_dtype": "fp4"}
    recipe = Recipe(config | {"moe_intermediate_size": 64}, fill=deepseek_v4.with_routing_tables)
    recipe.save(folder)
    exact = read_tensors(folder)
    stored: Tensors = dict(exact)
    for name in sorted(filter(re.compile(r".*\.w([123]|kv|[qo]_[ab])\.weight").fullmatch, exact)):
        rows, columns = exact[name].shape
        if ".experts." in name:
            codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            exponents = torch.randint(-5, -2, (rows, columns // 32))
        else:
            codes = (exact[name].float() * 256).to(FP8)
            exponents = torch.randint(-9, -6, (rows // 16, columns // 16))
        scales = torch.exp2(exponents.float()).to(torch.float8_e8m0fnu)
        stored[name], stored[name.removesuffix("weight") + "scale"] = codes, scales
        exact[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    write_tensors(folder, exact)
    cases = recipe.cases(recipe.reload(folder), folder)
    write_json(folder / "cases.json", [case for case in cases if "config" not in case])
    (folder / "config.v5.json").unlink(missing_ok=True)
    write_tensors(folder, stored)
    declare_quantization(folder, {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]})
    deepseek_v4.use_published_names(folder)


NARROW = TIED | {"num_hidden_layers": 2, "head_dim": 32}
STACKED = TIED | {
    "model_type": "qwen3_vl_moe",
    "text_config": qwen3_vl.MOE
    | NARROW
    | {"num_experts": 3, "rope_scaling": {"rope_type": "default"} | qwen3_vl.three_axes(6, 5, 5)},
    "vision_config": qwen3_vl.SMALL_TOWER
    | {"patch_size": 8, "out_hidden_size": 64, "deepstack_visual_indexes": [0]},
}
STACKED_DENSE = ["lm_head", "model.visual", "mlp.gate"]
ORIGINALS = {
    # The last block of each row and column is short.
    "blocks": Original(
        Recipe(minimax.M2 | NARROW | {"rotary_dim": 16}),
        (24, 40),
        ["gate", "e_score_correction_bias", "lm_head"],
    ),
    "tensor": Original(Recipe(mistral3.MINISTRAL | NARROW), None, ["lm_head"]),
    "rows": Original(Recipe(mistral3.MINISTRAL | NARROW), ROW, ["lm_head"]),
    "stacked": Original(Recipe(STACKED, qwen), (16, 8), STACKED_DENSE),
    # Experts as `[E, H, 2I]`, and their scales turned with them.
    "stacked-transposed": Original(Recipe(STACKED, qwen, edits=[transpose_experts]), (16, 16), STACKED_DENSE),
}


def main() -> None:
    out, *names = sys.argv[1:]
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    makers: dict[str, Callable[[Path], None]] = {"fp4-experts": make_deepseek_v4}
    makers |= {name: partial(make, original) for name, original in ORIGINALS.items()}
    for name in names or makers:
        folder = Path(out, name)
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(0)
        makers[name](folder)


if __name__ == "__main__":
    main()
