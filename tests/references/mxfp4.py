"""gpt-oss's experts as OpenAI publishes them: MXFP4 blocks and scales."""

from pathlib import Path

import torch
import transformers as hf
from layouts import Tensors, declare_quantization, editing_tensors, read_tensors
from recipe import around_defaults

VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
BLOCK = 32
EXPONENT_BIAS = 127
KEPT_DENSE = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def unpack(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`[experts, inputs, outputs]`, as the dense model holds them."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()
    powers = scales.long() - EXPONENT_BIAS
    return (torch.tensor(VALUES)[codes] * 2.0 ** powers[..., None]).flatten(2).transpose(1, 2)


class PackedExperts:
    """Draws experts in packed form, so that the dense model computes with exactly those values."""

    def __init__(self) -> None:
        self.packed: Tensors = {}

    def fill(self, model: torch.nn.Module) -> None:
        around_defaults(model)
        for name, p in model.state_dict().items():
            if name.endswith(("gate_up_proj", "down_proj")):
                experts, inputs, outputs = p.shape
                codes = torch.randint(0, 16, (experts, outputs, inputs // BLOCK, BLOCK))
                powers = torch.randint(0, 2, codes.shape[:-1]) - (3 if "gate_up" in name else 8)
                blocks = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
                scales = (powers + EXPONENT_BIAS).to(torch.uint8)
                p.copy_(unpack(blocks, scales))
                self.packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    def store(self, folder: Path) -> None:
        with editing_tensors(folder) as tensors:
            for name in self.packed:
                tensors.pop(name.removesuffix("_blocks"), None)
            tensors |= self.packed
        declare_quantization(folder, {"quant_method": "mxfp4", "modules_to_not_convert": KEPT_DENSE})


def load_unpacked(folder: Path, dtype: torch.dtype) -> hf.PreTrainedModel:
    """The dense model, which unlike transformers' quantised one runs anywhere and in any dtype."""
    tensors = read_tensors(folder)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        tensors[name] = unpack(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")).contiguous()
    config = hf.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    return hf.GptOssForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, attn_implementation="eager"
    ).eval()
