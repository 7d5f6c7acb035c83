//! Language models that were fine-tuned for retrieval: Qwen3-Embedding, Qwen3-Reranker and EmbeddingGemma.

use mlx_rs::Dtype;
use mlxcel_core::layers::{
    AttentionSpec, Embedding, Encoder, EncoderAttention, EncoderBlock, EncoderPattern, Mlp,
    MlpSpec, Norm, NormPlacement, RopeSpec, sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use crate::families::gemma::gemma3;
use crate::families::llama::llama3;
use crate::retrieval::embeddings::Embeddings;

pub(super) fn with_defaults(config: &Config) -> Result<Config> {
    Ok(match config.model_type()?.as_str() {
        "qwen3" => llama3::with_defaults(config, "qwen2").with_defaults(json!({"head_dim": 128})),
        _ => gemma3::gemma3_defaults(config),
    })
}

pub(super) fn load(config: &Config, weights: &Weights) -> Result<(Embeddings, Encoder)> {
    config.only("is_causal", true)?;
    weights.ignore("lm_head");
    // sentence-transformers saves the model without its head, and so without the prefix.
    let has_prefix = weights.has("model.embed_tokens.weight");
    let weights = if has_prefix { weights.at("model") } else { weights.clone() };
    let (words, encoder) = match config.model_type()?.as_str() {
        "qwen3" => qwen3(config, &weights)?,
        _ => gemma3(config, &weights)?,
    };
    Ok((Embeddings::of_words(words), encoder))
}

fn qwen3(config: &Config, weights: &Weights) -> Result<(Embedding, Encoder)> {
    let spec = AttentionSpec::read(config)?
        .with_bias(config.flag("attention_bias")?)
        .with_rope(&RopeSpec::read(config)?, weights)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    let epsilon = config.positive("rms_norm_eps")?;
    let mut blocks = Vec::new();
    for (index, window) in llama3::qwen_windows(config)?.into_iter().enumerate() {
        let layer = weights.at("layers").at(index);
        let norm = |name: &str| Norm::rms(&layer.at(name), spec.width, epsilon);
        let head_norm = |name: &str| Norm::rms(&layer.at(name), spec.head_dim, epsilon);
        let norms = [norm("input_layernorm")?, norm("post_attention_layernorm")?];
        blocks.push(EncoderBlock {
            attention: EncoderAttention::load(
                &spec,
                EncoderPattern::Causal(window),
                &layer.at("self_attn"),
            )?
            .with_head_norms(head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?),
            mlp: Mlp::load(&mlp, &layer.at("mlp"))?,
            norms: NormPlacement::Input(norms),
        });
    }
    let norm = Norm::rms(&weights.at("norm"), spec.width, epsilon)?;
    let embedding = Embedding::load(config, &weights.at("embed_tokens"))?;
    Ok((embedding, Encoder::new(blocks, Some(norm), &mlp, weights)))
}

fn gemma3(config: &Config, weights: &Weights) -> Result<(Embedding, Encoder)> {
    config.only("attn_logit_softcapping", ())?;
    let mut spec = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    spec.scale = config.positive("query_pre_attn_scalar")?.powf(-0.5);
    let with_rope = |layer_type, theta_key| {
        spec.with_rope(&gemma3::layer_rope(config, layer_type, theta_key)?, weights)
    };
    let window = config.length("sliding_window")?;
    let [whole, near] = if config.flag("use_bidirectional_attention")? {
        [EncoderPattern::Bidirectional, EncoderPattern::Window(window / 2)]
    } else {
        [EncoderPattern::Causal(None), EncoderPattern::Causal(Some(window))]
    };
    let global = (with_rope("full_attention", "rope_theta")?, whole);
    let local = (with_rope("sliding_attention", "rope_local_base_freq")?, near);
    let mlp = MlpSpec::read(config, "hidden_activation")?;

    // As in the language model, the residual stream is scaled down where it would outgrow f16.
    let shrink = if weights.dtype() == Dtype::Float16 { 1.0 / 64.0 } else { 1.0 };
    let epsilon = config.positive("rms_norm_eps")?;
    let input_norm =
        |weights: Weights| Norm::rms_plus_one(&weights, spec.width, epsilon * shrink * shrink, 1.0);
    let output_norm = |weights: Weights| Norm::rms_plus_one(&weights, spec.width, epsilon, shrink);
    let head_norm = |weights: Weights| Norm::rms_plus_one(&weights, spec.head_dim, epsilon, 1.0);

    let period = config.maybe("sliding_window_pattern", Config::count)?.unwrap_or(6);
    let sliding = sliding_layers(config, |index| (index + 1) % period != 0)?;
    let mut blocks = Vec::new();
    for (index, slides) in sliding.into_iter().enumerate() {
        let layer = weights.at("layers").at(index);
        let attention = layer.at("self_attn");
        let (spec, sight) = if slides { &local } else { &global };
        let inputs = [
            input_norm(layer.at("input_layernorm"))?,
            input_norm(layer.at("pre_feedforward_layernorm"))?,
        ];
        let outputs = [
            output_norm(layer.at("post_attention_layernorm"))?,
            output_norm(layer.at("post_feedforward_layernorm"))?,
        ];
        blocks.push(EncoderBlock {
            attention: EncoderAttention::load(spec, *sight, &attention)?.with_head_norms(
                head_norm(attention.at("q_norm"))?,
                head_norm(attention.at("k_norm"))?,
            ),
            mlp: Mlp::load(&mlp, &layer.at("mlp"))?,
            norms: NormPlacement::InputAndOutput(inputs, outputs),
        });
    }
    let embedding = Embedding::load(config, &weights.at("embed_tokens"))?
        .scaled_by((spec.width as f32).sqrt() * shrink);
    Ok((embedding, Encoder::new(blocks, Some(input_norm(weights.at("norm"))?), &mlp, weights)))
}
