"""Ling 3."""

from pathlib import Path

from families import YARN
from layouts import editing_json, editing_tensors
from recipe import Recipe

from recipes.parts import FULL, LINEAR, NARROW

# With the fields that mlx-lm needs.
LING = NARROW | {
    "model_type": "bailing_hybrid",
    "num_hidden_layers": 2,
    "layer_group_size": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "short_conv_kernel_size": 4,
    "kda_safe_gate": True,
    "kda_lower_bound": -5.0,
    "no_kda_lora": True,
    "group_norm_size": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "rope_theta": 6e6,
    "rope_interleave": True,
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "num_experts": 4,
    "num_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}
OTHER = LING | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "mlp_layer_types": ["sparse", "dense", "sparse"],
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 10,
    "short_conv_kernel_size": 3,
    "kda_safe_gate": False,
    "q_lora_rank": None,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "v_head_dim": 10,
    "attention_bias": True,
    "rope_parameters": YARN | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 0.5},
    "rms_norm_eps": 0.01,
    "intermediate_size": 20,
    "moe_intermediate_size": 8,
    "moe_shared_expert_intermediate_size": 8,
    "num_shared_experts": 2,
    "norm_topk_prob": False,
    "expert_swiglu_limit_list": [0.4, 0, 0],
    "share_expert_swiglu_limit_list": [0, 0, 0.3],
}


def use_published_names(folder: Path) -> None:
    """transformers saves KDA's `o_proj` under the name that only latent attention's is published with."""
    with editing_tensors(folder) as tensors:
        module = "model.layers.0.attention"
        tensors[f"{module}.o_proj.weight"] = tensors.pop(f"{module}.dense.weight")
    with editing_json(folder / "config.json") as config:
        config["architectures"] = ["BailingMoeV3ForCausalLM"]


RECIPES = {
    "bailing_hybrid": Recipe(LING, edits=[use_published_names], converted=True),
    "bailing_hybrid-other": Recipe(OTHER),
}
