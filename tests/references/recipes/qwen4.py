"""The text models of Qwen4. Prompts are longer than the indexer's budget."""

from pathlib import Path

from layouts import editing_tensors
from recipe import Recipe

from recipes.parts import FULL, LINEAR, NARROW, TIED

DENSE = NARROW | {
    "model_type": "qwen4_text",
    "layer_types": [LINEAR, FULL],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 8,
    # With fewer heads, pools tie at a score of 0.
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
EXPERTS = DENSE | {
    "model_type": "qwen4_exp_text",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "ple_layer_ids": [1],
    "ple_embed_dim": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 2,
}
# Two layers have n-grams, and one of them is the last.
OTHER = TIED | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "num_attention_heads": 3,
    "head_dim": 8,
    "attention_bias": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]},
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "linear_conv_kernel_dim": 2,
    "output_gate_type": None,
    "hc_count": 3,
    "hc_lowrank": 5,
    "indexer_head_dim": 10,
    "indexer_budget": 9,
    "indexer_compress_ratio": 3,
    "rms_norm_eps": 0.01,
    "intermediate_size": 20,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 10,
    "norm_topk_prob": False,
    "ple_layer_ids": [3, 1],
    "ple_embed_dim": 18,
    "ple_conv_kernel_size": 3,
    "ngram_size": 4,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 20,
    "split_ngram_parts": 3,
    "seed": 7,
}
# Narrower heads would not shrink in a quantised cache.
MOE = {"model_type": "qwen4_moe_text", "head_dim": 16, "partial_rotary_factor": 0.5}


def drop_constants(folder: Path) -> None:
    """Some conversions leave the hashes to be derived from the config."""
    with editing_tensors(folder) as tensors:
        for name in [name for name, tensor in tensors.items() if not tensor.is_floating_point()]:
            del tensors[name]


RECIPES = {
    "qwen4_text": Recipe(DENSE),
    "qwen4_exp_text": Recipe(EXPERTS),
    "qwen4_moe_text": Recipe(EXPERTS | OTHER | MOE, edits=[drop_constants]),
}
