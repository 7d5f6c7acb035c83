"""Random 4-bit checkpoints of the tests' families: with real widths on a Mac, and tiny on Linux."""

import json
import shutil
import sys
from pathlib import Path

from harness import IS_MAC, ROOT, WORK, Json, run

CHECKPOINTS = ROOT / "tests/fixtures/checkpoints"
# What a Mac changes in each tiny checkpoint's config. The layers have the widths of a public model's.
SIZES: dict[str, Json] = {
    # Llama 3.2 1B
    "llama": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "vocab_size": 128256,
    },
    # Qwen3-30B-A3B, with few enough layers for a Mac of 8 GB
    "qwen3_moe": {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "mlp_only_layers": [],
        "vocab_size": 151936,
    },
    # Gemma 4 E4B, likewise
    "gemma4_text": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 12,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "num_kv_shared_layers": 0,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
    },
    # Nemotron-H 8B, likewise
    "nemotron_h": {
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "num_hidden_layers": 12,
        "hybrid_override_pattern": "M-M-M-M*-M-M",
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "vocab_size": 131072,
    },
}
# Linux needs widths that 4-bit groups divide.
TINY = {
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "hidden_size_per_layer_input": 64,
    "head_dim": 32,
}


def checkpoint(family: str) -> Path:
    folder = WORK / f"random-{family}"
    if not (folder / "ready").exists():
        shutil.copytree(CHECKPOINTS / family, folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 32768}
        (folder / "config.json").write_text(json.dumps(config | TINY | (SIZES[family] if IS_MAC else {})))
        run(sys.executable, "scripts/bench/random_checkpoint.py", folder)
        (folder / "ready").touch()
    return folder
