"""Write the values of a Llama's or a Granite's quantised GGUF file under its original's names, in float32.

from_gguf.py FILE ORIGINAL TARGET
"""

import json
import re
import sys
from pathlib import Path

import gguf
import mlx.core as mx

# The end of each original module's name, with llama.cpp's modules that hold its rows.
MODULES = {
    "embed_tokens": ["token_embd"],
    "lm_head": ["output"],
    "q_proj": ["attn_q"],
    "k_proj": ["attn_k"],
    "v_proj": ["attn_v"],
    "o_proj": ["attn_output"],
    "gate_proj": ["ffn_gate"],
    "up_proj": ["ffn_up"],
    "down_proj": ["ffn_down"],
    "shared_mlp.input_linear": ["ffn_gate", "ffn_up"],
    "shared_mlp.output_linear": ["ffn_down"],
    "moe.input_linear": ["ffn_gate_exps", "ffn_up_exps"],
    "moe.output_linear": ["ffn_down_exps"],
}


def main() -> None:
    file, original, target = map(Path, sys.argv[1:])
    config = json.loads((original / "config.json").read_text())
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    tensors = {name: x for shard in original.glob("*.safetensors") for name, x in mx.load(str(shard)).items()}
    for name, exact in tensors.items():
        parts = next((parts for end, parts in MODULES.items() if name.endswith(f"{end}.weight")), [])
        layer = "".join(f"blk.{number}." for number in re.findall(r"layers\.(\d+)", name))
        if found := [stored[f"{layer}{part}.weight"] for part in parts]:
            values = mx.concatenate(
                [mx.array(gguf.dequantize(one.data, one.tensor_type)) for one in found], -2
            )
            if parts[0] in ("attn_q", "attn_k"):
                # llama.cpp keeps the two values that RoPE turns together next to each other.
                values = values.reshape(-1, half_head, 2, exact.shape[-1]).swapaxes(1, 2).reshape(exact.shape)
            assert (values - exact).square().sum() < 0.1 * exact.astype(mx.float32).square().sum(), name
            tensors[name] = values
    mx.save_safetensors(str(target / "model.safetensors"), tensors)


if __name__ == "__main__":
    main()
