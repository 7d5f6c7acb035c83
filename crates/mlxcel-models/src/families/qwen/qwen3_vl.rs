//! The text model of Qwen3-VL: Qwen3 with positions on three axes, and image features in its first
//! layers.

use mlxcel_core::layers::{AttentionSpec, Decoder, RopeSpec};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::qwen3::normed_attention;
use super::qwen3_moe::feed_forward;
use crate::families::llama::llama3::llama_like;

/// Loads the text model of Qwen3-VL, dense or with experts.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config, &config.model_type()?);
    config.only("norm_topk_prob", true)?;
    let rope = RopeSpec::read(config)?.with_three_axes([24, 20, 20])?;
    let attention = AttentionSpec::read(config)?
        .with_bias(config.flag("attention_bias")?)
        .with_rope(&rope, weights)?;
    let decoder = llama_like(config, weights, &rope, |index, layer| {
        let feed_forward = feed_forward(config, &layer.at("mlp"), index, Ok)?;
        Ok((normed_attention(config, &attention, layer)?, feed_forward))
    })?;
    Ok(decoder.with_deepstack())
}

fn with_defaults(config: &Config, model_type: &str) -> Config {
    let by_variant = match model_type {
        "qwen3_vl_moe_text" => json!({
            "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
            "num_attention_heads": 16, "num_key_value_heads": 16, "tie_word_embeddings": true,
            "moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4,
        }),
        _ => json!({
            "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128, "num_experts": 0,
        }),
    };
    config.clone().with_alias("num_experts", "num_local_experts").with_defaults(by_variant).with_defaults(json!({
        "vocab_size": 151936, "hidden_act": "silu", "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-6, "rope_theta": 5e5, "decoder_sparse_step": 1, "norm_topk_prob": true,
    }))
}
