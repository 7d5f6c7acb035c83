//! Flint: Qwen3's experts under a sigmoid router, attention sinks, and positions in sliding layers only.

use mlx_rs::Dtype;
use mlxcel_core::layers::{
    AttentionSpec, Balancing, Decoder, Experts, Layer, Mlp, MlpSpec, RopeSpec, Router,
    sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::llama::llama3::llama_like;
use super::qwen::qwen3::normed_attention;
use super::qwen::qwen3_moe::{has_experts, shared_expert};

/// Loads Flint.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config =
        &config.clone().with_alias("num_experts", "num_local_experts").with_defaults(json!({
            "vocab_size": 150144, "hidden_size": 2048, "intermediate_size": 6144,
            "num_hidden_layers": 49, "num_attention_heads": 32, "num_key_value_heads": 4,
            "head_dim": 128, "hidden_act": "silu", "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-6, "sliding_window": 513, "decoder_sparse_step": 1,
            "mlp_only_layers": [0, 1], "moe_intermediate_size": 512, "num_experts": 256,
            "shared_expert_intermediate_size": 1024, "num_experts_per_tok": 6,
            "norm_topk_prob": true,
        }));
    config.only("attention_sink", true)?;
    config.only("scoring_func", "sigmoid")?;
    let rope = RopeSpec::read(config)?;
    let global = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    let local = global.with_window(Some(config.length("sliding_window")?));
    let local = local.with_rope(&rope, weights)?;
    let last = config.count("num_hidden_layers")? - 1;
    let slides = sliding_layers(config, |index| index > 1 && index % 4 != 1 && index != last)?;

    llama_like(config, weights, &rope, |index, layer| {
        let attention =
            normed_attention(config, if slides[index] { &local } else { &global }, layer)?;
        let weights = layer.at("self_attn");
        let sinks = if weights.has("sinks") { "sinks" } else { "softmax_offset" };
        let attention = attention.with_sinks(weights.tensor(sinks, &[global.heads])?);
        let feed_forward: Box<dyn Layer> = if has_experts(config, index)? {
            Box::new(experts(config, &layer.at("mlp"))?)
        } else {
            Box::new(Mlp::load(&MlpSpec::read(config, "hidden_act")?, &layer.at("mlp"))?)
        };
        Ok((attention, feed_forward))
    })
}

fn experts(config: &Config, weights: &Weights) -> Result<Experts> {
    let count = config.count("num_experts")?;
    // The original has no bias, and mlx-vlm's conversions store one of zeros.
    let bias = || weights.tensor_as("expert_bias", &[count], Dtype::Float32);
    let balancing = Balancing {
        bias: weights.has("expert_bias").then(bias).transpose()?,
        epsilon: config.flag("norm_topk_prob")?.then_some(1e-20),
        ..Balancing::default()
    };
    let router = Router::balanced(config, &weights.at("gate"), count, balancing)?;
    let expert = MlpSpec::read_sized(config, "hidden_act", "moe_intermediate_size")?;
    let shared = shared_expert(config, &weights.at("shared_expert"))?;
    Ok(Experts::load(router, &expert, weights)?.with_shared(Some(shared)))
}
