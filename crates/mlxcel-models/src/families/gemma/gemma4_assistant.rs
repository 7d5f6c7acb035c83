//! Gemma 4's assistant: a small drafter that attends to the target model's KV cache.

use mlxcel_core::layers::{Assistant, Decoder, Embedding, Head, Layers, Residual, SharedAttention};
use mlxcel_core::{Config, Error, LanguageModel, Result, Weights};
use serde_json::json;

use super::gemma4::{feed_forward, rms_norm};
use super::gemma4_config::{LayerPlan, attention_spec, with_defaults};

/// Whether `model_type` names an assistant: a model that only drafts tokens for another.
pub fn is_assistant(model_type: &str) -> bool {
    ["gemma4_assistant", "gemma4_unified_assistant"].contains(&model_type)
}

/// Builds the assistant that `outer` describes, for the model whose config is `target`.
pub fn load_assistant(
    outer: &Config,
    weights: &Weights,
    target: &Config,
) -> Result<Box<dyn LanguageModel>> {
    let outer = &outer.with_defaults(json!({
        "backbone_hidden_size": 1536, "num_centroids": 2048, "centroid_intermediate_top_k": 32,
        "tie_word_embeddings": true,
    }));
    let config = &text_config(outer, "_assistant")?;
    if !target.model_type()?.starts_with("gemma4") {
        return Err(mismatch(format!("that is a `{}`", target.model_type()?)));
    }
    let target = &text_config(target, "_text")?;
    let (width, target_width) = (config.size("hidden_size")?, target.size("hidden_size")?);
    require_equal("hidden size", outer.size("backbone_hidden_size")?, target_width)?;
    require_equal("vocabulary", config.size("vocab_size")?, target.size("vocab_size")?)?;

    let sources = LayerPlan::read(target)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for (index, is_sliding) in LayerPlan::read(config)?.slides.into_iter().enumerate() {
        let layer = layers.begin();
        let norm = |name: &str| rms_norm(config, &layer.at(name), width);
        let weights = layer.at("self_attn");
        let (source, target_spec) = sources.source(target, &weights, is_sliding)?;
        let spec = attention_spec(config, &weights, index, is_sliding)?;
        require_equal("head size", spec.head_dim, target_spec.head_dim)?;
        require_equal("number of key heads", spec.kv_heads, target_spec.kv_heads)?;
        let query_norm = rms_norm(config, &weights.at("q_norm"), spec.head_dim)?;
        let attention = SharedAttention::load(&spec, source, query_norm, &weights)?;
        layers.push(
            Residual::new(norm("input_layernorm")?, attention.ahead_of_source())
                .with_output_norm(norm("post_attention_layernorm")?),
        );
        let gain = layer.tensor("layer_scalar", &[1])?;
        layers.push(feed_forward(config, &layer, false)?.with_gain(gain));
    }

    let ends =
        &outer.with_fields(json!({"vocab_size": config.size("vocab_size")?, "hidden_size": width}));
    let mut embedding = Embedding::load(ends, &weights.at("model.embed_tokens"))?;
    let head = if outer.flag("use_ordered_embeddings")? {
        Head::clustered(ends, weights, &embedding)?
    } else {
        Head::load(ends, &weights.at("lm_head"), &mut embedding)?
    };
    let norm = rms_norm(config, &weights.at("model.norm"), width)?;
    let decoder = Decoder::new(config, embedding, layers, norm, head, i32::MAX)?;
    Ok(Box::new(decoder.into_assistant(Assistant::load(weights, width, target_width)?)))
}

/// The config of the text model within `outer`, whose `model_type` may end in `suffix`.
fn text_config(outer: &Config, suffix: &str) -> Result<Config> {
    let model_type = format!("{}_text", outer.model_type()?.trim_end_matches(suffix));
    let text = outer.maybe("text_config", Config::section)?.unwrap_or_else(|| outer.clone());
    with_defaults(&text.with_defaults(json!({"model_type": model_type})))
}

fn require_equal(what: &str, expected: i32, found: i32) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    Err(mismatch(format!("it expects a {what} of {expected}, and the model has {found}")))
}

fn mismatch(reason: String) -> Error {
    Error::model(format!("this Gemma 4 assistant was made for another model: {reason}"))
}
