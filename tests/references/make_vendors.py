#!/usr/bin/env python3
"""Write tiny checkpoints in vendors' quantised formats, with the results they must give.

    make_vendors.py OUT_DIR [NAME ...]

Each format's own library packs the weights, and says what they stand for. Results are transformers' in
float32 from those values. Activations are not quantised. Needs autoawq, gptqmodel, compressed-tensors and
nvidia-modelopt, none of them with a GPU.
"""

import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers as hf
from common import Json, read_json, write_json
from families import TEXT
from layouts import Tensors, editing_json, read_tensors, write_tensors
from recipe import Recipe
from recipes.parts import TIED

PROJECTION = re.compile(r"(model\.layers\..*(?:_proj|\.w[123]))\.weight")
DENSE = TEXT["qwen2"] | {"num_hidden_layers": 1}
MIXTURE = TEXT["mixtral"] | TIED | {"num_hidden_layers": 1}


@dataclass
class Packed:
    stored: Tensors
    exact: Tensors
    # The config's `quantization_config`. None where the format has a file of its own.
    quantization: Json | None


def linears(folder: Path) -> tuple[Tensors, dict[str, torch.nn.Linear]]:
    """The checkpoint's tensors in float16, and a layer without a bias for each projection."""
    tensors = {name: tensor.half() for name, tensor in read_tensors(folder).items()}
    layers = {}
    for match in filter(None, map(PROJECTION.fullmatch, sorted(tensors))):
        layers[match[1]] = torch.nn.Linear(*reversed(tensors[match[0]].shape), bias=False)
        layers[match[1]].weight.data = tensors[match[0]].clone()
    return tensors, layers


def replace(tensors: Tensors, module: str, parts: Tensors) -> None:
    del tensors[f"{module}.weight"]
    tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}


def awq(version: str, folder: Path) -> Packed:
    from awq.modules.linear import WQLinear_GEMM, WQLinear_GEMV
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    stored, layers = linears(folder)
    exact, group = dict(stored), 32
    settings = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
    for module, layer in layers.items():
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight.data)
        packed = WQLinear_GEMM.from_linear(layer, 4, group, False, scales.T, zeros.T)
        values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
        exact[f"{module}.weight"] = values.T
        if version == "gemv":
            packed = WQLinear_GEMV.from_linear(layer, 4, group, False, scales, zeros)
        replace(stored, module, packed.state_dict())
    quantization = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    # AutoAWQ skips every module that has one of these within its name.
    routers = ["gate"] if any(name.endswith(".gate.weight") for name in stored) else None
    return Packed(stored, exact, quantization | {"version": version, "modules_to_not_convert": routers})


def gptq(settings: Json, folder: Path) -> Packed:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import QuantizeConfig, dynamic_get
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    stored, layers = linears(folder)
    exact = dict(stored)
    for module, layer in layers.items():
        bits, group = (
            dynamic_get(settings.get("dynamic"), module, key, settings[key]) for key in ["bits", "group_size"]
        )
        outputs, inputs = layer.weight.shape
        size = group if group > 0 else inputs
        groups = (torch.randperm(inputs) if settings["desc_act"] else torch.arange(inputs)) // size
        # Any codes will do. Zero points of 0 are the ones that the first version stores with a borrow.
        shape = (outputs, inputs // size)
        scales = ((1 + torch.rand(shape)) / 2**bits / inputs**0.5).half()
        zeros = torch.randint(2**bits, shape)
        codes = torch.randint(2**bits, (outputs, inputs))
        layer.weight.data = scales.float()[:, groups] * (codes - zeros[:, groups])
        packed = TorchLinear(bits, group, False, settings["desc_act"], inputs, outputs)
        packed.pack_original(layer, scales.float(), zeros.float(), groups.int())
        parts = {part: getattr(packed, part) for part in ["qweight", "scales", "g_idx"]}
        packed.post_init()
        packed.scales = packed.scales.float()
        exact[f"{module}.weight"] = packed.dequantize_weight().T
        assert torch.equal(exact[f"{module}.weight"], layer.weight.data)
        if settings["checkpoint_format"] == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig(bits=bits))
            # AutoGPTQ gives every layer a bias.
            stored.setdefault(f"{module}.bias", torch.zeros(outputs).half())
        replace(stored, module, parts | {"qzeros": packed.qzeros})
    return Packed(stored, exact, {"quant_method": "gptq", "sym": False} | settings)


def compressed(groups: dict[str, Json], folder: Path) -> Packed:
    """`groups` has the scheme of the modules that each expression matches."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    stored, layers = linears(folder)
    exact, model = dict(stored), torch.nn.Module()
    for module, layer in layers.items():
        *parents, name = module.split(".")
        parent = model
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(name, layer.float())
    schemes = {f"group_{n}": {"targets": [f"re:{name}"]} | groups[name] for n, name in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes))
    for module, layer in layers.items():
        weight, arguments = layer.weight.data, layer.quantization_scheme.weights
        shared = weight.reshape(*layer.weight_scale.shape, -1)
        if arguments.strategy == "block":
            shared = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 32)).transpose(1, 2).flatten(2)
        overall = None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(shared.amin(-1), shared.amax(-1), arguments, overall)
        layer.weight_scale.data = scales.half().float()
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros
        exact[f"{module}.weight"] = fake_quantize(
            weight, layer.weight_scale, zeros, arguments, global_scale=overall
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    for module, layer in layers.items():
        parts = layer.state_dict()
        if parts["weight_scale"].dtype == torch.float32:
            parts["weight_scale"] = parts["weight_scale"].half()
        replace(stored, module, parts)
    compressor.update_config(str(folder))
    return Packed(stored, exact, read_json(folder / "config.json")["quantization_config"])


def model_optimizer(in_fp8: str | None, folder: Path) -> Packed:
    """NVFP4, but for the modules that match `in_fp8`."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    rules = list(mtq.NVFP4_DEFAULT_CFG["quant_cfg"])
    if in_fp8:
        fp8 = {"num_bits": (4, 3), "axis": None}
        rules += [{"quantizer_name": f"{in_fp8}{side}_quantizer", "cfg": fp8} for side in ["weight", "input"]]
    tokens = torch.randint(model.config.vocab_size, (4, 64))
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(tokens))
    with tempfile.TemporaryDirectory() as name:
        export_hf_checkpoint(model, export_dir=name)
        stored, quantization = (
            read_tensors(Path(name)),
            read_json(Path(name, "config.json"))["quantization_config"],
        )
        shutil.copy(Path(name, "hf_quant_config.json"), folder)
    exact = read_tensors(folder)
    for name in [name for name in exact if f"{name}_scale" in stored]:
        codes, scales = stored[name], stored[f"{name}_scale"]
        if codes.dtype == torch.uint8:
            exact[name] = NVFP4QTensor(exact[name].shape, torch.float32, codes).dequantize(
                scale=scales, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
            )
        else:
            exact[name] = from_quantized_weight(codes, scales, "fp8", torch.float32)
    # Older exports have only the file.
    return Packed(stored, exact, quantization if in_fp8 else None)


def integers(bits: int, group: int | None, symmetric: bool = True) -> Json:
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"weights": {"type": "int", "num_bits": bits, "symmetric": symmetric} | strategy}


def floats(bits: int, strategy: str, **more: object) -> Json:
    return {"weights": {"type": "float", "num_bits": bits, "strategy": strategy} | more}


GPTQ = {"bits": 4, "group_size": 32, "desc_act": False, "checkpoint_format": "gptq"}
OWN_BITS = {"+:.*o_proj": {"bits": 8, "group_size": -1}, "+:.*up_proj": {"bits": 3}, "+:.*down": {"bits": 2}}
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
VENDORS: dict[str, tuple[Json, Callable[[Path], Packed]]] = {
    "awq": (MIXTURE, partial(awq, "gemm")),
    "awq-gemv": (DENSE, partial(awq, "gemv")),
    "gptq": (DENSE, partial(gptq, GPTQ | {"dynamic": OWN_BITS})),
    "gptq-v2": (MIXTURE, partial(gptq, GPTQ | {"checkpoint_format": "gptq_v2", "group_size": 64})),
    "gptq-act-order": (DENSE, partial(gptq, GPTQ | {"desc_act": True})),
    "compressed": (
        MIXTURE,
        partial(
            compressed,
            {
                r".*\.w[13]": integers(4, 32),
                r".*\.w2": integers(4, 64, symmetric=False),
                ".*q_proj": integers(8, None, symmetric=False),
                ".*k_proj": integers(3, 32, symmetric=False),
                ".*v_proj": integers(6, 32),
                ".*o_proj": integers(8, None) | {"input_activations": BY_TOKEN | {"type": "int"}},
            },
        ),
    ),
    "compressed-floats": (
        DENSE,
        partial(
            compressed,
            {
                ".*(gate|up)_proj": floats(4, "tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn),
                ".*down_proj": floats(4, "group", group_size=32, scale_dtype=torch.uint8),
                ".*self_attn": floats(8, "channel") | {"input_activations": BY_TOKEN | {"type": "float"}},
            },
        ),
    ),
    "compressed-small-groups": (
        DENSE,
        partial(
            compressed,
            {
                ".*mlp": integers(4, 16, symmetric=False),
                ".*[qkv]_proj": integers(4, 32),
                ".*o_proj": floats(8, "block", block_structure=[32, 32])
                | {"input_activations": BY_TOKEN | {"type": "float"}},
            },
        ),
    ),
    "nvfp4": (MIXTURE, partial(model_optimizer, None)),
    "nvfp4-with-fp8": (DENSE, partial(model_optimizer, "*self_attn*")),
}


def make(config: Json, pack: Callable[[Path], Packed], folder: Path) -> None:
    recipe = Recipe(config)
    recipe.save(folder)
    (folder / "config.v5.json").unlink()
    plain = read_json(folder / "config.json")
    packed = pack(folder)
    write_json(folder / "config.json", plain)
    write_tensors(folder, packed.exact)
    cases = recipe.cases(recipe.reload(folder), folder)
    write_json(folder / "cases.json", [case for case in cases if "config" not in case])
    write_tensors(folder, packed.stored)
    if packed.quantization:
        with editing_json(folder / "config.json") as fields:
            fields["quantization_config"] = packed.quantization


def main() -> None:
    out, *names = sys.argv[1:]
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in names or VENDORS:
        folder = Path(out, name)
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(0)
        make(*VENDORS[name], folder)


if __name__ == "__main__":
    main()
