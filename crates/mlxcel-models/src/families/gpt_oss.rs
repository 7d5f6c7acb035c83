//! gpt-oss: attention sinks, short windows in every other layer, and experts with a clamped gate.

use mlxcel_core::layers::{
    Activation, Attention, AttentionSpec, Decoder, Experts, MlpSpec, RopeSpec, Router,
    sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::llama::llama3::llama_like;

/// Loads gpt-oss, with its experts in floats or in MXFP4.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config =
        &config.clone().with_alias("num_local_experts", "num_experts").with_defaults(json!({
            "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
            "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
            "head_dim": 64, "attention_bias": true, "sliding_window": 128, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072, "rope_theta": 1.5e5, "num_local_experts": 128,
            "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32.0, "truncate": false,
                "original_max_position_embeddings": 4096,
            },
        }));
    config.only("hidden_act", "silu")?;
    let rope = RopeSpec::read(config)?;
    let global = AttentionSpec::read(config)?
        .with_bias(config.flag("attention_bias")?)
        .with_rope(&rope, weights)?;
    let local = global.with_window(config.maybe("sliding_window", Config::length)?);
    let slides = sliding_layers(config, |index| index % 2 == 0)?;
    let expert = MlpSpec {
        width: global.width,
        hidden: config.size("intermediate_size")?,
        activation: Activation::ClampedSwiglu {
            alpha: config.positive("swiglu_alpha")?,
            limit: config.positive("swiglu_limit")?,
        },
        gated: true,
        bias: true,
    };

    llama_like(config, weights, &rope, |index, layer| {
        let weights = layer.at("self_attn");
        let attention = Attention::load(if slides[index] { &local } else { &global }, &weights)?
            .with_sinks(weights.tensor("sinks", &[global.heads])?);
        let mixture = layer.at("mlp").renamed(&[("switch_mlp", "experts")]);
        let router = Router::biased_softmax(config, &mixture.at("router"), "num_local_experts")?;
        Ok((attention, Experts::load(router, &expert, &mixture)?))
    })
}
