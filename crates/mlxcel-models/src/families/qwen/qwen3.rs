//! Qwen3: Llama with a norm on each query and key head.

use mlxcel_core::layers::{Attention, AttentionSpec, Decoder, Mlp, MlpSpec, Norm, RopeSpec};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use crate::families::llama::llama3::{llama_like, qwen_windows, with_defaults};

/// Loads the dense Qwen3 models.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config, "qwen2").with_defaults(json!({"head_dim": 128}));
    let rope = RopeSpec::read(config)?;
    let attention = AttentionSpec::read(config)?
        .with_bias(config.flag("attention_bias")?)
        .with_rope(&rope, weights)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    let windows = qwen_windows(config)?;
    llama_like(config, weights, &rope, |index, layer| {
        Ok((
            normed_attention(config, &attention.with_window(windows[index]), layer)?,
            Mlp::load(&mlp, &layer.at("mlp"))?,
        ))
    })
}

pub(crate) fn normed_attention(
    config: &Config,
    spec: &AttentionSpec,
    layer: &Weights,
) -> Result<Attention> {
    let weights = layer.at("self_attn");
    let norm =
        |name: &str| Norm::rms(&weights.at(name), spec.head_dim, config.positive("rms_norm_eps")?);
    Ok(Attention::load(spec, &weights)?.with_head_norms(norm("q_norm")?, norm("k_norm")?))
}
