//! MiniMax M2: one norm over all query heads, partly rotated heads, and experts in every layer.

use mlx_rs::Dtype;
use mlxcel_core::layers::{
    Attention, AttentionSpec, Balancing, Decoder, Experts, MlpSpec, Norm, RopeSpec, Router,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::llama::llama3::llama_like;

/// Loads MiniMax M2 and its successors.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config =
        &config.clone().with_alias("num_local_experts", "num_experts").with_defaults(json!({
            "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
            "num_hidden_layers": 62, "num_attention_heads": 48, "num_key_value_heads": 8,
            "head_dim": 128, "hidden_act": "silu", "max_position_embeddings": 196608,
            "rms_norm_eps": 1e-6, "rope_theta": 5e6, "num_local_experts": 256,
            "num_experts_per_tok": 8,
        }));
    config.only("use_qk_norm", true)?;
    config.only("qk_norm_type", "per_layer")?;
    config.only("use_routing_bias", true)?;
    config.only("scoring_func", "sigmoid")?;
    config.only("shared_intermediate_size", 0)?;
    config.only("sliding_window", ())?;
    let spec = AttentionSpec::read(config)?;
    let rotated = config.maybe("rotary_dim", Config::count)?.unwrap_or(spec.head_dim);
    let fraction = f64::from(rotated) / f64::from(spec.head_dim);
    let rope =
        RopeSpec::read_partial(&config.with_defaults(json!({"partial_rotary_factor": fraction})))?;
    let spec = spec.with_rope(&rope, weights)?;
    let epsilon = config.positive("rms_norm_eps")?;
    let expert = MlpSpec::read(config, "hidden_act")?;
    let count = config.count("num_local_experts")?;

    llama_like(config, weights, &rope, |_, layer| {
        let weights = layer.at("self_attn");
        let norm =
            |name: &str, heads: i32| Norm::rms(&weights.at(name), heads * spec.head_dim, epsilon);
        let attention = Attention::load(&spec, &weights)?
            .with_norms_over_all_heads(norm("q_norm", spec.heads)?, norm("k_norm", spec.kv_heads)?);
        let mixture = layer.at("block_sparse_moe");
        let bias = mixture.tensor_as("e_score_correction_bias", &[count], Dtype::Float32)?;
        let balancing = Balancing { bias: Some(bias), ..Balancing::default() };
        let router = Router::balanced(config, &mixture.at("gate"), count, balancing)?;
        Ok((attention, Experts::load(router, &expert, &mixture)?))
    })
}
