//! SmolLM3: Llama without positions (NoPE) in every few layers.

use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Mlp, MlpSpec, RopeSpec, sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::llama3::llama_like;
use super::llama4::rope_layers;

/// Loads SmolLM3.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008,
        "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": true,
    }));
    let rope = RopeSpec::read(config)?;
    let without_rope = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    let with_rope = without_rope.with_rope(&rope, weights)?;
    let mlp = MlpSpec { bias: config.flag("mlp_bias")?, ..MlpSpec::read(config, "hidden_act")? };
    let rotates = rope_layers(config)?;
    let window = config.maybe("sliding_window", Config::length)?;
    let has_windows = config.flag("use_sliding_window")?;
    let slides = sliding_layers(config, |index| has_windows && !rotates[index as usize])?;
    llama_like(config, weights, &rope, |index, layer| {
        let spec = if rotates[index] { &with_rope } else { &without_rope };
        let spec = spec.with_window(window.filter(|_| slides[index]));
        Ok((Attention::load(&spec, &layer.at("self_attn"))?, Mlp::load(&mlp, &layer.at("mlp"))?))
    })
}
