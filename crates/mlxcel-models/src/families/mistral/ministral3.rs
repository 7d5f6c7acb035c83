//! Ministral 3: Mistral with an attention temperature that scales queries up beyond the original
//! context length.

use mlxcel_core::layers::{Attention, AttentionSpec, Decoder, Mlp, MlpSpec, RopeSpec, Temperature};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use crate::families::llama::llama3::llama_like;

/// Loads the text model of Ministral 3 and Devstral 2.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 128, "hidden_act": "silu", "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
            "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384,
            "llama_4_scaling_beta": 0.1,
        },
    }));
    let rope = RopeSpec::read(config)?;
    let mut attention = AttentionSpec::read(config)?
        .with_window(config.maybe("sliding_window", Config::length)?)
        .with_rope(&rope, weights)?;
    attention.temperature = Temperature::of(&rope)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    llama_like(config, weights, &rope, |_, layer| {
        Ok((
            Attention::load(&attention, &layer.at("self_attn"))?,
            Mlp::load(&mlp, &layer.at("mlp"))?,
        ))
    })
}
