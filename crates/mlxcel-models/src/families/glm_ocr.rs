//! The text model of GLM-OCR: norms before and after each block, and positions on three axes.

use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Layers, Mlp, MlpSpec, Norm, Residual, RopeSpec,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::deepseek_v3::ignore_prediction_layers;

/// Loads GLM-OCR's text model. A stored multi-token prediction layer is not loaded.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 59392, "hidden_size": 1024, "intermediate_size": 4096,
        "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 8,
        "hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    }));
    let mut rope = RopeSpec::read_partial(config)?.with_three_sections([8, 12, 12])?;
    rope.interleaved = true;
    let attention = AttentionSpec::read(config)?.with_rope(&rope, weights)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    let epsilon = config.positive("rms_norm_eps")?;
    let norm = |weights: Weights| Norm::rms(&weights, mlp.width, epsilon);
    ignore_prediction_layers(config, weights)?;

    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for _ in 0..config.count("num_hidden_layers")? {
        let layer = layers.begin();
        let attention = Attention::load(&attention, &layer.at("self_attn"))?;
        layers.push(
            Residual::new(norm(layer.at("input_layernorm"))?, attention)
                .with_output_norm(norm(layer.at("post_self_attn_layernorm"))?),
        );
        let mlp = Mlp::load(&mlp, &layer.at("mlp"))?;
        layers.push(
            Residual::new(norm(layer.at("post_attention_layernorm"))?, mlp)
                .with_output_norm(norm(layer.at("post_mlp_layernorm"))?),
        );
    }
    let norm = norm(weights.at("model.norm"))?;
    Decoder::new(config, embedding, layers, norm, head, rope.context_length()?)
}
