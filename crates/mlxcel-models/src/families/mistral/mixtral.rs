//! Mixtral: Mistral with a mixture of experts in every layer.

use mlxcel_core::layers::{Attention, AttentionSpec, Decoder, Experts, MlpSpec, RopeSpec, Router};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use crate::families::llama::llama3::{llama_like, with_defaults};

/// Loads Mixtral.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config =
        config.clone().with_alias("num_local_experts", "num_experts").with_defaults(json!({
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null,
            "num_local_experts": 8, "num_experts_per_tok": 2,
        }));
    let config = &with_defaults(&config, "mistral");
    let rope = RopeSpec::read(config)?;
    let attention = AttentionSpec::read(config)?
        .with_window(config.maybe("sliding_window", Config::length)?)
        .with_rope(&rope, weights)?;
    let expert = MlpSpec::read(config, "hidden_act")?;
    llama_like(config, weights, &rope, |_, layer| {
        let mixture = layer.at("block_sparse_moe");
        let router = Router::softmax(config, &mixture.at("gate"), "num_local_experts", true)?;
        Ok((
            Attention::load(&attention, &layer.at("self_attn"))?,
            Experts::load(router, &expert, &mixture)?,
        ))
    })
}
