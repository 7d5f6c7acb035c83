//! The text model of Qwen2-VL and Qwen2.5-VL: Qwen2 with positions on three axes.

use mlxcel_core::layers::{Attention, AttentionSpec, Decoder, Mlp, MlpSpec, RopeSpec};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use crate::families::llama::llama3::{llama_like, qwen_windows};

/// Loads the text model of Qwen2-VL or Qwen2.5-VL.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "sliding_window": 4096, "max_window_layers": 80,
    }));
    let rope = RopeSpec::read(config)?.with_three_sections([16, 24, 24])?;
    let mut attention = AttentionSpec::read(config)?.with_rope(&rope, weights)?;
    attention.qkv_bias = true;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    let windows = qwen_windows(config)?;
    llama_like(config, weights, &rope, |index, layer| {
        Ok((
            Attention::load(&attention.with_window(windows[index]), &layer.at("self_attn"))?,
            Mlp::load(&mlp, &layer.at("mlp"))?,
        ))
    })
}
