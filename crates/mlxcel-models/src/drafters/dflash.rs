//! DFlash and DFlash 2: Qwen3's layers, with the target model's embedding and head.

use mlxcel_core::layers::{
    AttentionSpec, BlockConv, DFlash, DFlashLayer, Linear, LogitScaling, Mlp, MlpSpec, Norm,
    RopeSpec, Selector, sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::{Value, json};

use crate::families::qwen::qwen3::normed_attention;

/// `config` with its defaults, and with the fields of its `dflash_config` at the top level.
pub(super) fn complete(config: &Config) -> Result<Config> {
    // Other drafters have a `dflash_config` too, and other layers.
    config.only("model_type", "qwen3")?;
    let architectures = config.optional::<Vec<String>>("architectures")?.unwrap_or_default();
    if architectures.iter().any(|name| name.contains("DSpark")) {
        return Err(config.unsupported("architectures"));
    }
    let own = config.raw("dflash_config").cloned().unwrap_or(Value::Null);
    let config = config
        .with_fields(own)
        .with_alias("is_causal", "causal")
        .with_alias("is_causal", "dflash_query_causal")
        .with_alias("sliding_window", "swa_window_size");
    Ok(config.with_defaults(json!({
        "block_size": 16, "head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144, "rope_theta": 1e7, "input_embedding_scale": 1.0,
        "output_multiplier": 1.0,
    })))
}

/// Loads the drafter whose [`complete`] config is `config`.
pub(super) fn load(config: &Config, weights: &Weights, is_second: bool) -> Result<DFlash> {
    config.only("attention_sink_bias", false)?;
    config.only("rope_is_neox_style", true)?;
    config.only("no_rope_layers", json!([]))?;
    let weights = &weights.at(weights.find(&["", "model"], "fc.weight"));
    let (width, epsilon) = (config.size("hidden_size")?, config.positive("rms_norm_eps")?);
    let norm = |weights: Weights| Norm::rms(&weights, width, epsilon);
    let spec = AttentionSpec::read(config)?
        .with_bias(config.flag("attention_bias")?)
        .with_rope(&RopeSpec::read(config)?, weights)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    let (is_causal, all_slide) = (config.flag("is_causal")?, config.flag("use_swa")?);

    let mut layers = Vec::new();
    for (index, slides) in sliding_layers(config, |_| all_slide)?.into_iter().enumerate() {
        let layer = weights.at("layers").at(index);
        let window = slides.then(|| config.length("sliding_window")).transpose()?;
        let attention = normed_attention(config, &spec.with_window(window), &layer)?;
        let conv = |name| is_second.then(|| BlockConv::load(config, &layer.at(name))).transpose();
        layers.push(DFlashLayer {
            attention: if is_causal { attention } else { attention.within_blocks() },
            mlp: Mlp::load(&mlp, &layer.at("mlp"))?,
            norms: [
                norm(layer.at("input_layernorm"))?,
                norm(layer.at("post_attention_layernorm"))?,
            ],
            convs: [conv("attention_conv")?, conv("mlp_conv")?],
        });
    }

    let tapped_layers: Vec<usize> = config.get("target_layer_ids")?;
    let Some(taps_width) = width.checked_mul(tapped_layers.len() as i32).filter(|&all| all > 0)
    else {
        return Err(config.invalid("target_layer_ids", "must name a few of the model's layers"));
    };
    let block_size = config.count("block_size")? as usize;
    if block_size < 2 {
        return Err(config.invalid("block_size", "leaves no room for a draft token"));
    }
    let mask_token: u32 = config.get("mask_token_id")?;
    if mask_token >= config.size("vocab_size")? as u32 {
        return Err(config.invalid("mask_token_id", "is beyond the vocabulary"));
    }
    let selector = || Selector::load(config, &weights.at("candidate_selector"));
    Ok(DFlash {
        tapped_layers,
        mix: Linear::load(&weights.at("fc"), taps_width, width, false)?,
        context_norm: norm(weights.at("hidden_norm"))?,
        embedding_scale: config.positive("input_embedding_scale")?,
        layers,
        norm: norm(weights.at("norm"))?,
        scaling: LogitScaling {
            factor: config.positive("output_multiplier")?,
            cap: config.maybe("final_logit_softcapping", Config::positive)?,
        },
        selector: is_second.then(selector).transpose()?,
        block_size,
        mask_token,
    })
}
