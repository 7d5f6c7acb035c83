//! Nomic BERT: BERT with RoPE in place of learned positions, and gated MLPs without biases.

use mlxcel_core::layers::{
    AttentionSpec, Embedding, Encoder, EncoderAttention, EncoderBlock, EncoderPattern, Mlp,
    MlpSpec, Norm, NormPlacement, RopeSpec,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::bert;
use crate::retrieval::embeddings::Embeddings;

/// The older configs have only GPT-2's names for these.
const ALIASES: [(&str, &str); 7] = [
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("layer_norm_eps", "layer_norm_epsilon"),
    ("max_position_embeddings", "max_trained_positions"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("rope_theta", "rotary_emb_base"),
];
const LAYER_NAMES: [(&str, &str); 5] = [
    ("qkv_proj", "attn.Wqkv"),
    ("o_proj", "attn.out_proj"),
    ("gate_proj", "mlp.fc12"),
    ("up_proj", "mlp.fc11"),
    ("down_proj", "mlp.fc2"),
];

pub(super) fn with_defaults(config: &Config) -> Result<Config> {
    let config =
        ALIASES.iter().fold(config.clone(), |config, (key, alias)| config.with_alias(key, alias));
    bert::with_defaults(&config.with_defaults(json!({
        "vocab_size": 30528, "hidden_act": "silu", "max_position_embeddings": 2048, "rope_theta": 1e3,
    })))
}

/// Texts may be longer than those that the model was trained on, unless its RoPE would then be rescaled.
pub(super) fn context_length(config: &Config) -> Result<i32> {
    let trained = config.length("max_position_embeddings")?;
    let stated = config.maybe("n_positions", Config::length)?;
    Ok(stated.filter(|_| config.raw("rotary_scaling_factor").is_none()).unwrap_or(0).max(trained))
}

pub(super) fn load(config: &Config, weights: &Weights) -> Result<(Embeddings, Encoder)> {
    for key in [
        "causal",
        "mlp_fc1_bias",
        "mlp_fc2_bias",
        "parallel_block",
        "prenorm",
        "qkv_proj_bias",
        "rotary_emb_interleaved",
        "use_rms_norm",
    ] {
        config.only(key, false)?;
    }
    config.only("moe_every_n_layers", 0)?;
    config.only("activation_function", "swiglu")?;
    config.only("rotary_emb_fraction", 1)?;
    config.only("rotary_emb_scale_base", ())?;
    let weights = &bert::body(weights);
    weights.ignore("pooler");
    let spec = AttentionSpec::read(config)?.with_rope(&RopeSpec::read(config)?, weights)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    let epsilon = config.positive("layer_norm_eps")?;
    let norm = |weights: Weights| Norm::layer(&weights, spec.width, epsilon, true);

    let mut blocks = Vec::new();
    for index in 0..config.count("num_hidden_layers")? {
        let layer = weights.at("encoder.layers").at(index).renamed(&LAYER_NAMES);
        blocks.push(EncoderBlock {
            attention: EncoderAttention::load(&spec, EncoderPattern::Bidirectional, &layer)?,
            mlp: Mlp::load(&mlp, &layer)?,
            norms: NormPlacement::AfterSum([norm(layer.at("norm1"))?, norm(layer.at("norm2"))?]),
        });
    }
    let types = [config.size("type_vocab_size")?, spec.width];
    let embeddings = Embeddings {
        segments: Some(weights.at("embeddings.token_type_embeddings").table(&types)?),
        norm: Some(norm(weights.at("emb_ln"))?),
        ..Embeddings::of_words(Embedding::load(config, &weights.at("embeddings.word_embeddings"))?)
    };
    Ok((embeddings, Encoder::new(blocks, None, &mlp, weights)))
}
