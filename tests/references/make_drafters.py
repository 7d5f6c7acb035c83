#!/usr/bin/env python3
"""Make tiny drafters as they are published alone, and record their logits.

    make_drafters.py FIXTURES --mlx-python PYTHON

Writes FIXTURES/drafters. The targets' hidden states are transformers' in float32. The drafters and
their logits are mlx-vlm's, so PYTHON is an interpreter that has it.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers as hf
from common import Json, load, random_prompt, read_json, write_json
from safetensors.torch import save_file

# Within the drafters' sliding windows, and far past them.
PROMPT_LENGTHS = [3, 40]
DFLASH: Json = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 1024,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 9,
    "num_target_layers": 3,
    "dtype": "bfloat16",
}
# Each drafter's target, its bits, and its config if it is not the target's own prediction layer.
DRAFTERS: dict[str, tuple[str, int | None, Json | None]] = {
    "mtp": ("qwen3_5-other", None, None),
    "mtp-moe-4bit": ("qwen3_5_moe-other", 4, None),
    "mtp-next": ("qwen3_next-other", None, None),
    "dflash": (
        "qwen3",
        None,
        DFLASH
        | {"hidden_size": 64, "num_target_layers": 2, "block_size": 6, "rope_theta": 50.0}
        | {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 1]}},
    ),
    "dflash-causal-8bit": (
        "qwen3_5-other",
        8,
        DFLASH
        | {"block_size": 6, "rope_theta": 50.0}
        | {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 2], "causal": True}},
    ),
    "dflash2": (
        "qwen3_5_moe-other",
        None,
        DFLASH
        | {
            "architectures": ["DFlash2DraftModel"],
            "layer_types": ["sliding_attention"] * 2,
            "rope_parameters": {"rope_theta": 50.0, "rope_type": "default"},
            "dflash_config": {
                "block_size": 6,
                "mask_token_id": 5,
                "target_layer_ids": [0, 1],
                "conv_group_size": 4,
                "conv_kernel_size": 2,
                "selector_rank": 8,
                "selector_top_k": 16,
                "input_embedding_scale": 2.0,
                "output_multiplier": 1.5,
                "final_logit_softcapping": 4.0,
            },
        },
    ),
}


def target_inputs(folder: Path) -> dict[str, torch.Tensor]:
    """All that a drafter takes from its target."""
    has_tower = "text_config" in read_json(folder / "config.json")
    model = load(hf.AutoModelForImageTextToText if has_tower else hf.AutoModelForCausalLM, folder)
    inputs = {"embedding": model.get_input_embeddings().weight.clone(), "head": model.lm_head.weight.clone()}
    # `output_hidden_states` would give the last layer's output after the final norm.
    outputs: list[torch.Tensor] = []
    for layer in (model.model.language_model if has_tower else model.model).layers:
        layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output))
    for length in PROMPT_LENGTHS:
        outputs.clear()
        prompt = torch.tensor([random_prompt(length)])
        hidden = model.model(input_ids=prompt).last_hidden_state
        first = model.lm_head(hidden[:, -1:]).argmax(-1)
        inputs |= {
            f"{length}.tokens": torch.cat([prompt, first], 1).int(),
            f"{length}.hidden": hidden,
            f"{length}.layers": torch.stack(outputs),
        }
    return inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fixtures", type=Path)
    parser.add_argument("--mlx-python", required=True)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    out = args.fixtures / "drafters"
    shutil.rmtree(out, ignore_errors=True)
    for name, (target, bits, config) in DRAFTERS.items():
        torch.manual_seed(0)
        folder = args.fixtures / "checkpoints" / target
        (out / name).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as directory:
            scratch = Path(directory)
            save_file(target_inputs(folder), scratch / "inputs.safetensors")
            if config:
                write_json(out / name / "config.json", config)
            else:
                source = hf.AutoConfig.from_pretrained(folder)
                source.get_text_config().hidden_act = "silu"  # mlx-vlm has no other
                write_json(scratch / "config.json", source.to_dict())
                shutil.copy(folder / "model.safetensors", scratch)
            oracle = Path(__file__).with_name("mlx_vlm_drafters.py")
            subprocess.run([args.mlx_python, oracle, scratch, out / name, str(bits or 0)], check=True)


if __name__ == "__main__":
    main()
