"""The text model of Inkling 2 Mini. Prompts are longer than the window and the reach of the biases."""

from recipe import Recipe

from recipes.parts import NARROW, without

LOCAL, GLOBAL = "hybrid_sliding", "hybrid"
TEXT = without(NARROW, "tie_word_embeddings") | {
    "model_type": "inkling2_loop_text",
    "vocab_size": 328,
    "unpadded_vocab_size": 320,
    "num_hidden_layers": 4,
    "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL],
    "n_layers_per_attn_res_block": 1,
    "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 4},
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 1,
    "swa_head_dim": 16,
    "sliding_window_size": 8,
    "d_rel": 4,
    "rel_extent": 12,
    "log_scaling_n_floor": 10,
    "intermediate_size": 32,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "route_scale": 2.0,
    "qk_l2_clip_threshold": 4.0,
    "rel_l2_clip_threshold": 2.0,
    "mlp_gate_softcap": 1.0,
    "mlp_up_softcap": 2.0,
    "final_logit_softcapping": 6.0,
}
# The loop ends the model, and the first layer is global.
OTHER = without(TEXT, "loop_config") | {
    "vocab_size": 320,
    "layer_types": [GLOBAL, LOCAL, LOCAL, GLOBAL],
    "n_layers_per_attn_res_block": 2,
    "loop_layer_index_start": 2,
    "loop_layer_index_end": 4,
    "loop_num_passes": 2,
    "loop_gate_rank": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "swa_num_attention_heads": 3,
    "swa_num_key_value_heads": 3,
    "swa_head_dim": 5,
    "sliding_window_size": 5,
    "d_rel": 3,
    "rel_extent": 70,
    "log_scaling_alpha": 0.5,
    "conv_kernel_size": 3,
    "intermediate_size": 8,
    "n_routed_experts": 5,
    "scoring_func": "sqrtsoftplus",
    "qk_l2_clip_threshold": 2.0,
    "rms_norm_eps": 0.01,
}

RECIPES = {"inkling2_loop_text": Recipe(TEXT), "inkling2_loop_text-other": Recipe(OTHER)}
