//! DeepSeek V3: latent attention, and many small experts beside shared ones.

use mlxcel_core::layers::{
    Decoder, Experts, LatentAttention, Layer, Mlp, MlpSpec, Rope, RopeSpec, Router, Temperature,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::llama::llama3::llama_like;

/// Loads DeepSeek V3 and R1, and Kimi K2. A stored multi-token prediction layer is not loaded.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config =
        &config.clone().with_alias("n_routed_experts", "num_local_experts").with_defaults(json!({
            "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
            "num_hidden_layers": 61, "num_attention_heads": 128, "hidden_act": "silu",
            "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_interleave": true,
            "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3,
            "moe_intermediate_size": 2048, "n_shared_experts": 1, "n_routed_experts": 256,
            "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
            "routed_scaling_factor": 2.5,
        }));
    // transformers saves Kimi K2.5's layers under its tower's name for them.
    let layers = weights.find(&["model.layers", "model.blocks"], "0.input_layernorm.weight");
    let weights = &weights.renamed(&[("model.layers", layers)]);
    let dense_layers = config.index("first_k_dense_replace")? as usize;
    deepseek_like(config, weights, |index| index < dense_layers)
}

/// Latent attention in every layer, and experts in those that are not dense.
pub(crate) fn deepseek_like(
    config: &Config,
    weights: &Weights,
    is_dense: impl Fn(usize) -> bool,
) -> Result<Decoder> {
    latent_decoder(config, weights, RopeSpec::read(config)?, None, |index, weights| {
        feed_forward(config, weights, is_dense(index))
    })
}

/// Latent attention in every layer. `feed_forward` loads a layer's `mlp`, given the layer's index.
pub(crate) fn latent_decoder(
    config: &Config,
    weights: &Weights,
    mut rope_spec: RopeSpec,
    temperature: Option<Temperature>,
    feed_forward: impl Fn(usize, &Weights) -> Result<Box<dyn Layer>>,
) -> Result<Decoder> {
    let (rope, gain) = latent_rope(config, weights, &mut rope_spec)?;
    ignore_prediction_layers(config, weights)?;
    llama_like(config, weights, &rope_spec, |index, layer| {
        let feed_forward = feed_forward(index, &layer.at("mlp"))?;
        let attention = LatentAttention::load(config, &layer.at("self_attn"), Some(&rope), gain)?;
        Ok((attention.with_temperature(temperature), feed_forward))
    })
}

/// The RoPE of latent attention, and the factor on its scores that goes with YaRN.
pub(crate) fn latent_rope(
    config: &Config,
    weights: &Weights,
    spec: &mut RopeSpec,
) -> Result<(Rope, f32)> {
    config.only("num_key_value_heads", config.count("num_attention_heads")?)?;
    spec.interleaved = config.flag("rope_interleave")?;
    let gain = match spec.parameters.optional("mscale_all_dim")? {
        Some(strength) if spec.rule()? != "default" => spec.mscale(strength)?.powi(2),
        _ => 1.0,
    };
    Ok((Rope::new(spec, config.count("qk_rope_head_dim")?, weights)?, gain))
}

pub(crate) fn feed_forward(
    config: &Config,
    weights: &Weights,
    is_dense: bool,
) -> Result<Box<dyn Layer>> {
    config.only("scoring_func", "sigmoid")?;
    config.only("topk_method", "noaux_tc")?;
    config.only("moe_layer_freq", 1)?;
    if is_dense {
        return Ok(Box::new(Mlp::load(&MlpSpec::read(config, "hidden_act")?, weights)?));
    }
    let router = Router::grouped_sigmoid(config, &weights.at("gate"))?;
    Ok(Box::new(mixture(config, weights, router)?))
}

/// Routed experts beside `n_shared_experts` shared ones.
pub(crate) fn mixture(config: &Config, weights: &Weights, router: Router) -> Result<Experts> {
    let expert = MlpSpec::read_sized(config, "hidden_act", "moe_intermediate_size")?;
    let shared = shared_experts(config, "n_shared_experts", &expert, weights)?;
    Ok(Experts::load(router, &expert, weights)?.with_shared(shared))
}

/// The `config[count_key]` shared experts, which are stored as one wider MLP.
pub(crate) fn shared_experts(
    config: &Config,
    count_key: &str,
    expert: &MlpSpec,
    weights: &Weights,
) -> Result<Option<Mlp>> {
    let Some(count @ 1..) = config.maybe(count_key, Config::index)? else {
        return Ok(None);
    };
    let spec = MlpSpec { hidden: expert.hidden.saturating_mul(count).min(1 << 29), ..*expert };
    Mlp::load(&spec, &weights.at("shared_experts")).map(Some)
}

/// Marks the multi-token prediction layers as unused. They are numbered after the decoder's layers.
pub(crate) fn ignore_prediction_layers(config: &Config, weights: &Weights) -> Result<()> {
    let config = config.clone().with_alias("num_nextn_predict_layers", "num_mtp_layers");
    let first = config.count("num_hidden_layers")?;
    let count = config.maybe("num_nextn_predict_layers", Config::index)?.unwrap_or(0);
    (first..first + count).for_each(|index| weights.at("model.layers").ignore(index));
    Ok(())
}
