//! GLM's mixtures of experts: DeepSeek's router, after plain or latent attention.

use mlxcel_core::layers::{Attention, AttentionSpec, Decoder, RopeSpec, layers_of_type};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::deepseek_v3::{deepseek_like, feed_forward, ignore_prediction_layers};
use super::llama::llama3::llama_like;
use super::qwen::qwen3::normed_attention;

/// Loads GLM-4.5 and its successors. A stored multi-token prediction layer is not loaded.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config).with_defaults(json!({
        "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944,
        "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 128,
        "num_experts_per_tok": 8, "routed_scaling_factor": 1.0,
    }));
    let rope = RopeSpec::read_partial(config)?;
    let mut spec = AttentionSpec::read(config)?.with_rope(&rope, weights)?;
    spec.qkv_bias = config.flag("attention_bias")?;
    let dense_layers = config.index("first_k_dense_replace")? as usize;
    ignore_prediction_layers(config, weights)?;
    llama_like(config, weights, &rope, |index, layer| {
        let attention = if config.flag("use_qk_norm")? {
            normed_attention(config, &spec, layer)?
        } else {
            Attention::load(&spec, &layer.at("self_attn"))?
        };
        Ok((attention, feed_forward(config, &layer.at("mlp"), index < dense_layers)?))
    })
}

/// Loads GLM-4.7-Flash, which has latent attention. A stored multi-token prediction layer is not
/// loaded.
pub(crate) fn load_lite(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config).with_defaults(json!({
        "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240,
        "num_hidden_layers": 47, "num_attention_heads": 20, "max_position_embeddings": 202752,
        "rope_interleave": true, "q_lora_rank": 768, "kv_lora_rank": 512,
        "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
        "first_k_dense_replace": 1, "moe_intermediate_size": 1536, "n_routed_experts": 64,
        "num_experts_per_tok": 4, "routed_scaling_factor": 1.8,
    }));
    let dense_layers = config.index("first_k_dense_replace")?;
    let is_dense = layers_of_type(config, "mlp_layer_types", ["dense", "sparse"], |index| {
        index < dense_layers
    })?;
    deepseek_like(config, weights, |index| is_dense[index])
}

fn with_defaults(config: &Config) -> Config {
    config.clone().with_alias("n_routed_experts", "num_local_experts").with_defaults(json!({
        "hidden_act": "silu", "rms_norm_eps": 1e-5, "n_shared_experts": 1, "topk_group": 1,
        "norm_topk_prob": true,
    }))
}
