"""DeepSeek V4. Prompts are longer than the window, the largest pool and the indexer's budget."""

from pathlib import Path

import torch
from layouts import editing_tensors
from recipe import Recipe, around_defaults

from recipes.parts import NARROW, SLIDE, TIED, without

INDEXED, DENSE = "compressed_sparse_attention", "heavily_compressed_attention"
V4 = without(NARROW, "intermediate_size") | {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 128, 4, 0],
    "num_hash_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 8,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
    "moe_intermediate_size": 32,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.0,
    # With fewer heads, pools tie at a score of 0.
    "index_n_heads": 16,
    "index_head_dim": 8,
    "index_topk": 4,
}
OTHER = (
    without(V4, "compress_ratios", "num_hash_layers", "qk_rope_head_dim", "rope_scaling")
    | TIED
    | {
        "layer_types": [INDEXED, SLIDE, DENSE],
        "mlp_layer_types": ["moe", "moe", "hash_moe"],
        "compress_rates": {INDEXED: 3, DENSE: 7},
        "num_attention_heads": 3,
        "head_dim": 12,
        "partial_rotary_factor": 0.5,
        "q_lora_rank": 10,
        "o_groups": 3,
        "o_lora_rank": 5,
        "sliding_window": 5,
        "rope_theta": 30.0,
        "compress_rope_theta": 200.0,
        "moe_intermediate_size": 8,
        "n_routed_experts": 5,
        "num_experts_per_tok": 3,
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 2.0,
        "swiglu_limit": 0.5,
        "rms_norm_eps": 0.01,
        "hc_mult": 2,
        "hc_eps": 0.01,
        "hc_sinkhorn_iters": 2,
        "index_n_heads": 15,
        "index_head_dim": 6,
        "index_topk": 3,
    }
)


def with_routing_tables(model: torch.nn.Module) -> None:
    around_defaults(model)
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(table), model.config.n_routed_experts).argsort()
            table.copy_(order[:, : table.shape[1]])


def use_published_names(folder: Path) -> None:
    """DeepSeek's own have no `model.`, and no modules for the last connection to the streams."""
    published = {
        "embed_tokens.": "embed.",
        "lm_head.": "head.",
        "hc_head.hc_": "hc_head_",
        ".attn.norm.": ".attn.kv_norm.",
    }
    with editing_tensors(folder) as tensors:
        for saved in list(tensors):
            name = saved.removeprefix("model.")
            for old, new in published.items():
                name = name.replace(old, new)
            tensors[name] = tensors.pop(saved)


RECIPES = {
    "deepseek_v4": Recipe(V4, prompt_length=139, fill=with_routing_tables, edits=[use_published_names]),
    "deepseek_v4-other": Recipe(OTHER, fill=with_routing_tables),
}
