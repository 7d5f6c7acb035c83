//! Phi-3: Llama with fused projections, partly rotated heads and LongRoPE.

use mlxcel_core::layers::{Attention, AttentionSpec, Decoder, Mlp, MlpSpec, RopeSpec};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::llama::llama3::llama_like;

/// Loads the models whose `model_type` is `phi3`.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }));
    for key in ["attention_bias", "mlp_bias", "lm_head_bias"] {
        config.only(key, false)?;
    }
    let rope = RopeSpec::read_partial(config)?;
    let attention = AttentionSpec::read(config)?
        .with_window(config.maybe("sliding_window", Config::length)?)
        .with_rope(&rope, weights)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    llama_like(config, weights, &rope, |_, layer| {
        Ok((
            Attention::load(&attention, &layer.at("self_attn"))?,
            Mlp::load(&mlp, &layer.at("mlp"))?,
        ))
    })
}
