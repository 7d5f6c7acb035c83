//! Cohere2: one norm feeds attention and the MLP side by side, and only sliding layers have positions.

use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Layers, Mlp, MlpSpec, Norm, Parallel, Residual, RopeSpec,
    sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

/// Loads Command R7B and Command A.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &config
        .clone()
        .with_alias("sliding_window_pattern", "_sliding_window_pattern")
        .with_defaults(json!({
            "vocab_size": 256000, "hidden_size": 8192, "intermediate_size": 22528,
            "num_hidden_layers": 40, "num_attention_heads": 64, "hidden_act": "silu",
            "max_position_embeddings": 8192, "layer_norm_eps": 1e-5, "logit_scale": 0.0625,
            "tie_word_embeddings": true, "sliding_window": 4096, "sliding_window_pattern": 4,
        }));
    config.only("use_qk_norm", false)?;
    config.only("use_parallel_block", true)?;
    config.only("use_gated_activation", true)?;
    config.only("position_embedding_type", "rope_gptj")?;
    let mut rope = RopeSpec::read(config)?;
    rope.interleaved = true;
    let global = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    let window = config.maybe("sliding_window", Config::length)?;
    let local = global.with_window(window).with_rope(&rope, weights)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    let norm = |weights: Weights| {
        Norm::layer(&weights, mlp.width, config.positive("layer_norm_eps")?, false)
    };

    let period = config.maybe("sliding_window_pattern", Config::count)?.unwrap_or(4);
    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for slides in sliding_layers(config, |index| (index + 1) % period != 0)? {
        let layer = layers.begin();
        let attention = Attention::load(
            if slides && window.is_some() { &local } else { &global },
            &layer.at("self_attn"),
        )?;
        let both = Parallel(attention, Mlp::load(&mlp, &layer.at("mlp"))?);
        layers.push(Residual::new(norm(layer.at("input_layernorm"))?, both));
    }
    let head = head.scaled_by(config.positive("logit_scale")?);
    Decoder::new(
        config,
        embedding,
        layers,
        norm(weights.at("model.norm"))?,
        head,
        rope.context_length()?,
    )
}
