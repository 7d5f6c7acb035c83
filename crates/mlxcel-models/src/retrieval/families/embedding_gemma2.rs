//! EmbeddingGemma 2: Gemma 4's layers, attending both ways. Its towers stay on the disk.

use mlxcel_core::layers::{
    AttentionSpec, Embedding, Encoder, EncoderAttention, EncoderBlock, EncoderPattern, Mlp,
    MlpSpec, Norm, NormPlacement, PerLayerInputs, RopeSpec, sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use crate::families::gemma::gemma4_config::head_sizes;
use crate::retrieval::dense::{Dense, Function};
use crate::retrieval::embeddings::Embeddings;
use crate::retrieval::output::Output;

/// The text model's fields, beside those of the whole checkpoint.
pub(super) fn with_defaults(config: &Config) -> Result<Config> {
    let mut text = config.optional::<serde_json::Map<_, _>>("text_config")?.unwrap_or_default();
    text.retain(|key, _| key != "model_type");
    Ok(config.with_fields(text.into()).with_defaults(json!({
        "vocab_size": 262144, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256, "global_head_dim": 512,
        "num_global_key_value_heads": 1, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "sliding_window": 512,
        "sliding_window_pattern": 6, "hidden_size_per_layer_input": 512, "embedding_dim": 768,
        "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention": {"rope_theta": 1e6}},
    })))
}

pub(super) fn load(config: &Config, weights: &Weights) -> Result<(Embeddings, Encoder)> {
    let weights = &body(weights);
    let mlp = MlpSpec::read(config, "hidden_activation")?;
    let epsilon = config.positive("rms_norm_eps")?;
    let period = config.count("sliding_window_pattern")?;
    let mut sliding = sliding_layers(config, |index| (index + 1) % period != 0)?;
    *sliding.last_mut().expect("a model has layers") = false;

    let mut blocks = Vec::new();
    for (index, slides) in sliding.into_iter().enumerate() {
        let layer = weights.at("layers").at(index);
        let (layer_type, pattern) = match slides {
            true => ("sliding_attention", EncoderPattern::Window(config.length("sliding_window")?)),
            false => ("full_attention", EncoderPattern::Bidirectional),
        };
        let spec =
            AttentionSpec::read(&config.with_fields(head_sizes(config, index, slides, true)?))?
                .with_bias(config.flag("attention_bias")?)
                .with_rope(&RopeSpec::of_layer_type(config, layer_type)?, weights)?;
        let norm = |name: &str| Norm::rms(&layer.at(name), mlp.width, epsilon);
        let head_norm = |name: &str| Norm::rms(&layer.at(name), spec.head_dim, epsilon);
        let unscaled = AttentionSpec { scale: 1.0, ..spec.clone() };
        blocks.push(EncoderBlock {
            attention: EncoderAttention::load(&unscaled, pattern, &layer.at("self_attn"))?
                .with_head_norms(head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?)
                .with_value_norm(Norm::weightless(weights, epsilon)),
            mlp: Mlp::load(&mlp, &layer.at("mlp"))?,
            norms: NormPlacement::InputAndOutput(
                [norm("input_layernorm")?, norm("pre_feedforward_layernorm")?],
                [norm("post_attention_layernorm")?, norm("post_feedforward_layernorm")?],
            ),
        });
    }
    let norm = Norm::rms(&weights.at("norm"), mlp.width, epsilon)?;
    let encoder = Encoder::new(blocks, Some(norm), &mlp, weights)
        .with_per_layer_inputs(PerLayerInputs::load(config, weights)?);
    let words = Embedding::load(config, &weights.at("embed_tokens"))?;
    Ok((Embeddings::of_words(words.scaled_by((mlp.width as f32).sqrt())), encoder))
}

/// Load this before the encoder, since [`body`] looks for the embedding among the tensors not yet loaded.
pub(super) fn projection(config: &Config, weights: &Weights) -> Result<Output> {
    let shape = [config.size("hidden_size")?, config.size("embedding_dim")?];
    Dense::load(&body(weights).at("embedding_projection"), shape, false, Function::Identity)
        .map(Output::Dense)
}

fn body(weights: &Weights) -> Weights {
    if weights.has("embed_tokens.weight") {
        weights.clone()
    } else {
        weights.text_model().at("model")
    }
}
