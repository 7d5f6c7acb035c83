//! Llama 4's text model: chunked attention with RoPE, a few global layers without RoPE, and one
//! routed expert for each token.

use mlxcel_core::layers::{
    Attention, AttentionPattern, AttentionSpec, Decoder, Experts, Layer, Mlp, MlpSpec, Norm,
    RopeSpec, Router, Temperature,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::llama3::llama_like;

/// Loads the text model of Llama 4 Scout and Maverick.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 202048, "hidden_size": 5120, "intermediate_size": 8192,
        "intermediate_size_mlp": 16384, "num_hidden_layers": 48, "num_attention_heads": 40,
        "num_key_value_heads": 8, "head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072, "rope_theta": 5e5, "num_local_experts": 16,
        "num_experts_per_tok": 1, "interleave_moe_layer_step": 1, "use_qk_norm": true,
        "no_rope_layer_interval": 4, "attention_chunk_size": 8192,
        "attn_temperature_tuning": true, "floor_scale": 8192, "attn_scale": 0.1,
    }));
    let mut rope = RopeSpec::read(config)?;
    rope.interleaved = true;
    let has_norms = config.flag("use_qk_norm")?;
    // Llama 4 applies its QK norms after RoPE, and `Attention` before. The two orders agree unless
    // RoPE also scales.
    if has_norms && matches!(rope.rule()?.as_str(), "yarn" | "longrope") {
        return Err(rope.parameters.unsupported("rope_type"));
    }
    let plain = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    let rotary = plain.with_rope(&rope, weights)?;
    // Early configs have a number here, in place of a boolean.
    let is_tuned = config.raw("attn_temperature_tuning").is_some_and(|on| *on != false && *on != 0);
    let temperature = Temperature {
        period: config.positive("floor_scale")?,
        strength: config.get("attn_scale")?,
        offset: 1,
    };
    let positionless = AttentionSpec { temperature: is_tuned.then_some(temperature), ..plain };
    let uses_rope = rope_layers(config)?;
    let patterns = patterns(config, &uses_rope)?;

    let expert = MlpSpec::read(config, "hidden_act")?;
    let dense = MlpSpec { hidden: config.size("intermediate_size_mlp")?, ..expert };
    let listed: Option<Vec<usize>> = config.optional("moe_layers")?;
    let period = config.index("interleave_moe_layer_step")? as usize;
    let epsilon = config.positive("rms_norm_eps")?;

    llama_like(config, weights, &rope, |index, layer| {
        let spec = if uses_rope[index] { &rotary } else { &positionless };
        let spec = AttentionSpec { pattern: patterns[index], ..spec.clone() };
        let mut attention = Attention::load(&spec, &layer.at("self_attn"))?;
        if has_norms && uses_rope[index] {
            let norm = || Norm::weightless(weights, epsilon);
            attention = attention.with_head_norms(norm(), norm());
        }
        let weights = layer.at("feed_forward");
        let has_experts = match &listed {
            Some(layers) => layers.contains(&index),
            None => (index + 1).is_multiple_of(period),
        };
        let feed_forward: Box<dyn Layer> = if has_experts {
            let router = Router::sigmoid(config, &weights.at("router"), "num_local_experts")?;
            let shared = Mlp::load(&expert, &weights.at("shared_expert"))?;
            Box::new(
                Experts::load(router, &expert, &weights)?
                    .with_router_weight_on_input()
                    .with_shared(Some(shared)),
            )
        } else {
            Box::new(Mlp::load(&dense, &weights)?)
        };
        Ok((attention, feed_forward))
    })
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that does use RoPE.
pub(super) fn rope_layers(config: &Config) -> Result<Vec<bool>> {
    let layers = config.count("num_hidden_layers")?;
    let period = config.count("no_rope_layer_interval")?;
    match config.optional::<Vec<u8>>("no_rope_layers")?.unwrap_or_default() {
        flags if flags.is_empty() => Ok((1..=layers).map(|number| number % period != 0).collect()),
        flags if flags.len() >= layers as usize => {
            Ok(flags.iter().map(|&flag| flag != 0).collect())
        }
        flags => Err(config
            .invalid("no_rope_layers", format!("has {} entries for {layers} layers", flags.len()))),
    }
}

fn patterns(config: &Config, uses_rope: &[bool]) -> Result<Vec<AttentionPattern>> {
    let chunked = config
        .maybe("attention_chunk_size", Config::length)?
        .map_or(AttentionPattern::Causal, AttentionPattern::Chunk);
    let types: Option<Vec<String>> = config.optional("layer_types")?;
    let pattern =
        |index: usize| match types.as_ref().map(|types| types.get(index).map(String::as_str)) {
            None => Ok(if uses_rope[index] { chunked } else { AttentionPattern::Causal }),
            Some(Some("chunked_attention")) => Ok(chunked),
            Some(Some("full_attention")) => Ok(AttentionPattern::Causal),
            Some(_) => Err(config.unsupported("layer_types")),
        };
    (0..config.count("num_hidden_layers")? as usize).map(pattern).collect()
}
