//! Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers.

use mlxcel_core::layers::{AttentionSpec, Decoder, Experts, Layer, Mlp, MlpSpec, RopeSpec, Router};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::qwen3::normed_attention;
use crate::families::llama::llama3::{llama_like, qwen_window};

/// Loads the Qwen3 mixtures of experts.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config =
        &config.clone().with_alias("num_experts", "num_local_experts").with_defaults(json!({
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
            "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
            "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
            "sliding_window": 4096, "decoder_sparse_step": 1, "moe_intermediate_size": 768,
            "num_experts": 128, "num_experts_per_tok": 8,
        }));
    let rope = RopeSpec::read(config)?;
    let attention = AttentionSpec::read(config)?
        .with_bias(config.flag("attention_bias")?)
        .with_window(qwen_window(config)?)
        .with_rope(&rope, weights)?;
    llama_like(config, weights, &rope, |index, layer| {
        let feed_forward = feed_forward(config, &layer.at("mlp"), index, Ok)?;
        Ok((normed_attention(config, &attention, layer)?, feed_forward))
    })
}

/// The MLP of layer `index` if the layer is dense, or else its experts, passed through `finish`.
pub(crate) fn feed_forward(
    config: &Config,
    weights: &Weights,
    index: usize,
    finish: impl Fn(Experts) -> Result<Experts>,
) -> Result<Box<dyn Layer>> {
    if !has_experts(config, index)? {
        return Ok(Box::new(Mlp::load(&MlpSpec::read(config, "hidden_act")?, weights)?));
    }
    let expert = MlpSpec::read_sized(config, "hidden_act", "moe_intermediate_size")?;
    let renormalise = config.flag("norm_topk_prob")?;
    let router = Router::softmax(config, &weights.at("gate"), "num_experts", renormalise)?;
    Ok(Box::new(finish(Experts::load(router, &expert, weights)?)?))
}

/// Whether layer `index` is a mixture of experts.
pub(crate) fn has_experts(config: &Config, index: usize) -> Result<bool> {
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let period = config.count("decoder_sparse_step")? as usize;
    let is_sparse = (index + 1).is_multiple_of(period) && !dense_layers.contains(&index);
    Ok(config.index("num_experts")? > 0 && is_sparse)
}

/// The expert that every token uses, in the families that give it a size of its own.
pub(crate) fn shared_expert(config: &Config, weights: &Weights) -> Result<Mlp> {
    let spec = MlpSpec::read_sized(config, "hidden_act", "shared_expert_intermediate_size")?;
    Mlp::load(&spec, weights)
}
