//! Qwen3-Next and Qwen3.5: the gated delta rule, with gated attention in every few layers.

use mlxcel_core::layers::{
    Attention, AttentionPattern, AttentionSpec, Decoder, Experts, GatedDelta, Layer, Linear, Mlp,
    MlpSpec, Norm, PredictionLayer, Residual, RopeSpec, layers_of_type,
};
use mlxcel_core::{Config, Error, Result, Weights};
use serde_json::json;

use super::qwen3_moe::feed_forward;
use crate::families::llama::llama3::llama_like_with_norm;

/// Loads Qwen3-Next, and the text models of Qwen3.5 and its successors, dense or with experts.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let model_type = config.model_type()?;
    let config = &with_defaults(config, &model_type);
    config.only("attn_output_gate", true)?;
    config.only("use_sliding_window", false)?;
    let mut rope = RopeSpec::read_partial(config)?;
    if model_type != "qwen3_next" {
        rope = rope.with_three_axes([11, 11, 10])?;
    }
    let spec = AttentionSpec { output_gate: true, ..AttentionSpec::read(config)? }
        .with_bias(config.flag("attention_bias")?)
        .with_rope(&rope, weights)?;
    let period = config.count("full_attention_interval")?;
    let kinds = ["full_attention", "linear_attention"];
    let attends = layers_of_type(config, "layer_types", kinds, |index| (index + 1) % period == 0)?;

    let is_converted = is_converted(weights, &attends);
    let epsilon = config.positive("rms_norm_eps")?;
    let norm = |weights: Weights, width: i32| {
        if is_converted {
            Norm::rms(&weights, width, epsilon)
        } else {
            Norm::rms_plus_one(&weights, width, epsilon, 1.0)
        }
    };
    let stream_norm = |weights: Weights| norm(weights, spec.width);
    let attention = |spec: &AttentionSpec, layer: &Weights| {
        let weights = layer.at("self_attn");
        let head_norm = |name: &str| norm(weights.at(name), spec.head_dim);
        Attention::load(spec, &weights)?.with_head_norms(head_norm("q_norm")?, head_norm("k_norm")?)
    };
    let mlp = |config: &Config, index: usize, layer: &Weights| {
        let weights = layer.at("mlp");
        feed_forward(config, &weights, index, |experts| {
            with_shared_expert(experts, config, &weights)
        })
    };

    let decoder = llama_like_with_norm(config, weights, &rope, stream_norm, |index, layer| {
        let mixer: Box<dyn Layer> = if attends[index] {
            Box::new(attention(&spec, layer)?)
        } else {
            Box::new(GatedDelta::load(config, &layer.at("linear_attn"))?)
        };
        Ok((mixer, mlp(config, index, layer)?))
    })?;
    if !weights.wants_prediction_layers() {
        weights.ignore("mtp");
        return Ok(decoder);
    }
    let mtp = prediction_weights(config, weights)?;
    let layer = mtp.at("layers.0");
    let spec = AttentionSpec { pattern: AttentionPattern::AfterFirst, ..spec.clone() };
    let sparse = &config.with_fields(json!({"mlp_only_layers": [], "decoder_sparse_step": 1}));
    let blocks = [
        Residual::new(stream_norm(layer.at("input_layernorm"))?, attention(&spec, &layer)?),
        Residual::new(stream_norm(layer.at("post_attention_layernorm"))?, mlp(sparse, 0, &layer)?),
    ];
    Ok(decoder.with_prediction_layer(PredictionLayer::load(&mtp, spec.width, stream_norm, blocks)?))
}

fn prediction_weights(config: &Config, weights: &Weights) -> Result<Weights> {
    config.only("mtp_num_hidden_layers", 1)?;
    config.only("mtp_use_dedicated_embeddings", false)?;
    if !weights.mentions("mtp.fc.") {
        return Err(Error::model(
            "this checkpoint has no prediction layers (`mtp.*`). mlx-lm and mlx-vlm drop them; \
 `mlxcel convert` keeps Qwen3.5's from the original",
        ));
    }
    Ok(weights.at(weights.find(&["mtp", "language_model.mtp"], "fc.weight")))
}

/// Whether an MLX converter wrote these weights. Originals store most norm weights as `w − 1`, and
/// the converters add the 1. The only sign of that is that they also transpose `conv1d.weight`.
fn is_converted(weights: &Weights, attends: &[bool]) -> bool {
    let first_linear = attends.iter().position(|attends| !attends).unwrap_or(0);
    let layer = weights.at("model.layers").at(first_linear);
    layer.shape_of("linear_attn.conv1d.weight").is_some_and(|shape| shape.last() == Some(&1))
}

fn with_shared_expert(experts: Experts, config: &Config, weights: &Weights) -> Result<Experts> {
    let spec = MlpSpec::read_sized(config, "hidden_act", "shared_expert_intermediate_size")?;
    let shared = Mlp::load(&spec, &weights.at("shared_expert"))?;
    let gate = Linear::load(&weights.at("shared_expert_gate"), spec.width, 1, false)?;
    Ok(experts.with_shared(Some(shared)).with_shared_gate(gate))
}

fn with_defaults(config: &Config, model_type: &str) -> Config {
    let config = match model_type {
        "qwen3_next" => config.with_defaults(json!({
            "vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48,
            "num_experts": 512, "num_experts_per_tok": 10,
        })),
        "qwen3_5_moe_text" => config.with_defaults(
            json!({"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}),
        ),
        _ => config.with_defaults(json!({
            "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
            "num_key_value_heads": 4, "num_experts": 0,
        })),
    };
    config.with_defaults(json!({
        "vocab_size": 248320, "hidden_size": 2048, "num_attention_heads": 16,
        "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "decoder_sparse_step": 1, "norm_topk_prob": true, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }))
}
