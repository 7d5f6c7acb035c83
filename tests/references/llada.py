"""Reference checkpoints of the diffusion models."""

from pathlib import Path

import diffusion
import families
import torch
import transformers as hf
from common import ID, Json, ids_flag, make_tokenizer, random_prompt, save_random, write_json
from safetensors.torch import load_file, save_file

LLADA_NAMES = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "model.layers": "model.transformer.blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}


def respell_as_llada(config: Json, folder: Path) -> Json:
    weights = load_file(folder / "model.safetensors")
    for old, new in LLADA_NAMES.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return {
        "model_type": "llada",
        "architectures": ["LLaDAModelLM"],
        "d_model": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "mlp_hidden_size": config["intermediate_size"],
        "mlp_ratio": 4,
        "vocab_size": config["vocab_size"],
        "embedding_size": config["vocab_size"],
        "max_sequence_length": 1024,
        "rope": True,
        "rope_theta": config["rope_theta"],
        "layer_norm_type": "rms",
        "rms_norm_eps": config["rms_norm_eps"],
        "block_type": "llama",
        "activation_type": "silu",
        "weight_tying": False,
        "include_bias": False,
        "mask_token_id": ID["<[MASK]>"],
        "eos_token_id": 2,
        "pad_token_id": 2,
    }


def make_diffusion(name: str, folder: Path) -> None:
    """Both families are a Llama stack without the causal mask."""
    variable = name == "illada"
    config = families.RMS | {"model_type": "llama", "tie_word_embeddings": variable}
    model = save_random(hf.AutoModelForCausalLM, config, folder)
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    (folder / "config.v5.json").unlink()

    def forward(ids: list[int]) -> torch.Tensor:
        unmasked = torch.zeros(1, 1, len(ids), len(ids))
        return model(torch.tensor([ids]), attention_mask=unmasked, use_cache=False).logits[0]

    def attempt(steps: int, strength: int, power: int) -> tuple[float, Json]:
        prompt = random_prompt(11)
        tokens, margin = diffusion.generate(
            forward,
            prompt,
            mask=ID["<[MASK]>"],
            budget=32,
            block=8,
            steps=steps,
            variable=variable,
            end_think=tokenizer.encode("</think>", add_special_tokens=False),
            strength=strength,
            power=power,
        )
        flags = [
            "--block-length",
            "8",
            "--steps-per-block",
            str(steps),
            "--end-think-boost",
            str(strength),
            "--end-think-power",
            str(power),
        ]
        return margin, {"args": ids_flag(prompt) + flags, "expect": {"token_ids": tokens}}

    cases = [
        max((attempt(*setting) for _ in range(20)), key=lambda a: a[0])[1]
        for setting in [(8, 0, 2), (3, 0, 2), (8, 100, 3), (8, 12, 1), (4, 100, 3)]
    ]
    write_json(folder / "cases.json", cases)
    illada = config | {"model_type": "illada", "architectures": ["ILLaDAForCausalLM"]}
    write_json(folder / "config.json", illada if variable else respell_as_llada(config, folder))
