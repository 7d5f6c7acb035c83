//! Laguna: a number of query heads for each layer, a gate on each head, and experts beside a shared one.

use mlx_rs::Dtype;
use mlxcel_core::layers::{
    AttentionSpec, Balancing, Decoder, Experts, GateFunction, Layer, Mlp, MlpSpec, OutputGate,
    RopeSpec, Router, Scores, layers_of_type, sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::{Value, json};

use super::llama::llama3::llama_like;
use super::qwen::qwen3::normed_attention;
use super::qwen::qwen3_moe::shared_expert;

const HEADS: &str = "num_attention_heads_per_layer";

/// Loads Laguna.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 100352, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 40, "num_attention_heads": 48, "num_key_value_heads": 8,
        "head_dim": 128, "hidden_act": "silu", "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6, "sliding_window": 512, "gating": true, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "moe_routed_scaling_factor": 1.0,
        "rope_parameters": {
            "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
        },
    }));
    config.only("moe_apply_router_weight_on_input", false)?;
    config.only("moe_router_score_func", "sigmoid")?;
    let slides = sliding_layers(config, |_| false)?;
    let is_dense =
        layers_of_type(config, "mlp_layer_types", ["dense", "sparse"], |index| index == 0)?;
    let heads = heads_of_layers(config, slides.len())?;
    let global_rope = RopeSpec::of_layer_type(config, "full_attention")?;

    llama_like(config, weights, &global_rope, |index, layer| {
        let spec = attention_spec(config, &heads[index])?;
        let spec = if slides[index] {
            let rope = RopeSpec::of_layer_type(config, "sliding_attention")?;
            spec.with_window(Some(config.length("sliding_window")?)).with_rope(&rope, weights)?
        } else {
            spec.with_rope(&global_rope, weights)?
        };
        let feed_forward: Box<dyn Layer> = if is_dense[index] {
            Box::new(Mlp::load(&MlpSpec::read(config, "hidden_act")?, &layer.at("mlp"))?)
        } else {
            Box::new(experts(config, &layer.at("mlp"))?)
        };
        Ok((normed_attention(config, &spec, layer)?, feed_forward))
    })
}

fn heads_of_layers(config: &Config, layers: usize) -> Result<Vec<Value>> {
    let usual = vec![config.count("num_attention_heads")?.into(); layers];
    let heads: Vec<Value> = config.optional(HEADS)?.unwrap_or(usual);
    if heads.len() != layers {
        return Err(
            config.invalid(HEADS, format!("has {} entries for {layers} layers", heads.len()))
        );
    }
    Ok(heads)
}

fn attention_spec(config: &Config, heads: &Value) -> Result<AttentionSpec> {
    let heads = config.with_fields(json!({HEADS: heads})).count(HEADS)?;
    let spec = AttentionSpec::read(&config.with_fields(json!({"num_attention_heads": heads})))?;
    // As in transformers, no value of `gating` switches the gate off.
    let gate = match config.raw("gating") {
        Some(gating) if gating == true || gating == "per-head" => OutputGate::ByHead,
        _ => OutputGate::ByFeature,
    };
    let output_gate = Some(gate(GateFunction::Softplus));
    Ok(AttentionSpec { output_gate, ..spec }.with_bias(config.flag("attention_bias")?))
}

/// The original, transformers and the MLX converters each name the parts in their own way.
fn experts(config: &Config, weights: &Weights) -> Result<Experts> {
    const BIAS: &str = "e_score_correction_bias";
    let count = config.count("num_experts")?;
    let holder = weights.at(weights.find(&["experts", "gate"], BIAS));
    let cap = config.optional::<f32>("moe_router_logit_softcapping")?.filter(|&cap| cap > 0.0);
    let balancing = Balancing {
        scores: Scores::Sigmoid(cap),
        bias: Some(holder.tensor_as(BIAS, &[count], Dtype::Float32)?),
        factor: config.positive("moe_routed_scaling_factor")?,
        ..Balancing::default()
    };
    let gate = weights.at(weights.find(&["gate", "gate.proj"], "weight"));
    let router = Router::balanced(config, &gate, count, balancing)?;
    let expert = MlpSpec::read_sized(config, "hidden_act", "moe_intermediate_size")?;
    let shared = weights.find(&["shared_expert", "shared_experts"], "down_proj.weight");
    let shared = shared_expert(config, &weights.at(shared))?;
    Ok(Experts::load(router, &expert, weights)?.with_shared(Some(shared)))
}
