//! Llama, with Mistral and Qwen2, which differ from it only in biases and sliding windows.

use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Layer, Layers, Mlp, MlpSpec, Norm, Residual, RopeSpec,
    sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

/// Loads Llama 2 and 3, Mistral, Qwen2 and Qwen2.5.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let model_type = config.model_type()?;
    let config = &with_defaults(config, &model_type);
    let rope = RopeSpec::read(config)?;
    let mut attention = AttentionSpec::read(config)?.with_rope(&rope, weights)?;
    let mut mlp = MlpSpec::read(config, "hidden_act")?;
    let windows = match model_type.as_str() {
        "qwen2" => {
            attention.qkv_bias = true;
            qwen_windows(config)?
        }
        "mistral" => {
            let window = config.maybe("sliding_window", Config::length)?;
            sliding_layers(config, |_| true)?
                .into_iter()
                .map(|slides| window.filter(|_| slides))
                .collect()
        }
        _ => {
            attention = attention.with_bias(config.flag("attention_bias")?);
            mlp.bias = config.flag("mlp_bias")?;
            vec![None; config.count("num_hidden_layers")? as usize]
        }
    };
    llama_like(config, weights, &rope, |index, layer| {
        Ok((
            Attention::load(&attention.with_window(windows[index]), &layer.at("self_attn"))?,
            Mlp::load(&mlp, &layer.at("mlp"))?,
        ))
    })
}

/// A decoder of Llama's shape. `parts` loads a layer's attention and feed-forward network, given
/// the layer's index and weights.
pub(crate) fn llama_like<A: Layer + 'static, F: Layer + 'static>(
    config: &Config,
    weights: &Weights,
    rope: &RopeSpec,
    parts: impl Fn(usize, &Weights) -> Result<(A, F)>,
) -> Result<Decoder> {
    let width = config.size("hidden_size")?;
    let epsilon = config.positive("rms_norm_eps")?;
    llama_like_with_norm(
        config,
        weights,
        rope,
        |weights| Norm::rms(&weights, width, epsilon),
        parts,
    )
}

/// Like [`llama_like`], with norms that `norm` loads.
pub(crate) fn llama_like_with_norm<A: Layer + 'static, F: Layer + 'static>(
    config: &Config,
    weights: &Weights,
    rope: &RopeSpec,
    norm: impl Fn(Weights) -> Result<Norm>,
    parts: impl Fn(usize, &Weights) -> Result<(A, F)>,
) -> Result<Decoder> {
    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for index in 0..config.count("num_hidden_layers")? as usize {
        let layer = layers.begin();
        let (attention, feed_forward) = parts(index, &layer)?;
        layers.push(Residual::new(norm(layer.at("input_layernorm"))?, attention));
        layers.push(Residual::new(norm(layer.at("post_attention_layernorm"))?, feed_forward));
    }
    let norm = norm(weights.at("model.norm"))?;
    Decoder::new(config, embedding, layers, norm, head, rope.context_length()?)
}

/// Each layer's sliding window. Qwen configs always state one, but it applies only with
/// `use_sliding_window`, and only from layer `max_window_layers` on.
pub(crate) fn qwen_windows(config: &Config) -> Result<Vec<Option<i32>>> {
    let window = qwen_window(config)?;
    let first = config.index("max_window_layers")?;
    Ok(sliding_layers(config, |index| index >= first)?
        .into_iter()
        .map(|slides| window.filter(|_| slides))
        .collect())
}

pub(crate) fn qwen_window(config: &Config) -> Result<Option<i32>> {
    if config.flag("use_sliding_window")? {
        config.maybe("sliding_window", Config::length)
    } else {
        Ok(None)
    }
}

/// Fills in transformers' defaults for `model_type`.
pub(crate) fn with_defaults(config: &Config, model_type: &str) -> Config {
    let by_variant = match model_type {
        "mistral" => json!({
            "intermediate_size": 14336, "num_key_value_heads": 8,
            "max_position_embeddings": 131072, "sliding_window": 4096,
        }),
        "qwen2" => json!({
            "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
            "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
        }),
        _ => json!({}),
    };
    config.with_defaults(by_variant).with_defaults(json!({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
    }))
}
