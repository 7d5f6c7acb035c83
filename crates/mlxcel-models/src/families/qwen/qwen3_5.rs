//! Qwen3-Next and Qwen3.5: the gated delta rule, with gated attention in every few layers.

use mlxcel_core::layers::{
    Attention, AttentionPattern, AttentionSpec, Decoder, Experts, GatedDelta, Layer, Linear, Norm,
    OutputGate, PredictionLayer, Residual, RopeSpec, layers_of_type,
};
use mlxcel_core::{Config, Error, Result, Weights};
use serde_json::json;

use super::qwen3_moe::{feed_forward, shared_expert};
use crate::families::llama::llama3::llama_like_with_norm;

/// The text families that this module loads, which are those with a prediction layer.
pub(crate) const MODEL_TYPES: [&str; 3] = ["qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"];

/// Loads Qwen3-Next, and the text models of Qwen3.5 and its successors, dense or with experts.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config)?;
    let period = config.count("full_attention_interval")?;
    let kinds = ["full_attention", "linear_attention"];
    let attends = layers_of_type(config, "layer_types", kinds, |index| (index + 1) % period == 0)?;
    let parts = Parts::new(config, weights, is_converted(weights, &attends))?;

    let norm = |weights| parts.stream_norm(weights);
    let decoder = llama_like_with_norm(config, weights, &parts.rope, norm, |index, layer| {
        let mixer: Box<dyn Layer> = if attends[index] {
            Box::new(parts.attention(&parts.spec, layer)?)
        } else {
            Box::new(GatedDelta::load(config, &layer.at("linear_attn"))?)
        };
        Ok((mixer, mlp(config, index, layer)?))
    })?;
    if !weights.wants_prediction_layers() {
        weights.ignore("mtp");
        return Ok(decoder);
    }
    let weights = &prediction_weights(weights)?;
    // OptiQ copies an original's prediction layer as it is. This norm's weights then average 0 or less.
    let is_copied =
        weights.mean_of("pre_fc_norm_embedding.weight")?.is_some_and(|mean| mean < 0.15);
    let parts = Parts { is_converted: parts.is_converted && !is_copied, ..parts };
    Ok(decoder.with_prediction_layer(parts.prediction_layer(weights)?))
}

/// Loads a prediction layer that is a checkpoint of its own. `config` is its model's text config.
pub(crate) fn load_prediction_layer(config: &Config, weights: &Weights) -> Result<PredictionLayer> {
    // mlx-vlm drops the prefix from the names when it adds the 1 to the norms.
    let prefix = weights.find(&["", "mtp"], "fc.weight");
    Parts::new(&with_defaults(config)?, weights, prefix.is_empty())?
        .prediction_layer(&weights.at(prefix))
}

/// Loads the parts that the model's layers and its prediction layer have in common.
pub(super) struct Parts<'a> {
    config: &'a Config,
    pub rope: RopeSpec,
    pub spec: AttentionSpec,
    /// See [`is_converted`].
    is_converted: bool,
}

impl<'a> Parts<'a> {
    pub fn new(config: &'a Config, weights: &Weights, is_converted: bool) -> Result<Self> {
        config.only("attn_output_gate", true)?;
        config.only("use_sliding_window", false)?;
        let mut rope = RopeSpec::read_partial(config)?;
        if config.model_type()? != "qwen3_next" {
            rope = rope.with_three_axes([11, 11, 10])?;
        }
        let output_gate = Some(OutputGate::WithQueries);
        let spec = AttentionSpec { output_gate, ..AttentionSpec::read(config)? }
            .with_bias(config.flag("attention_bias")?)
            .with_rope(&rope, weights)?;
        Ok(Self { config, rope, spec, is_converted })
    }

    pub fn norm(&self, weights: Weights, width: i32) -> Result<Norm> {
        let epsilon = self.config.positive("rms_norm_eps")?;
        if self.is_converted {
            Norm::rms(&weights, width, epsilon)
        } else {
            Norm::rms_plus_one(&weights, width, epsilon, 1.0)
        }
    }

    fn stream_norm(&self, weights: Weights) -> Result<Norm> {
        self.norm(weights, self.spec.width)
    }

    pub fn attention(&self, spec: &AttentionSpec, layer: &Weights) -> Result<Attention> {
        let weights = layer.at("self_attn");
        let head_norm = |name: &str| self.norm(weights.at(name), spec.head_dim);
        Ok(Attention::load(spec, &weights)?
            .with_head_norms(head_norm("q_norm")?, head_norm("k_norm")?))
    }

    fn prediction_layer(&self, weights: &Weights) -> Result<PredictionLayer> {
        self.config.only("mtp_num_hidden_layers", 1)?;
        self.config.only("mtp_use_dedicated_embeddings", false)?;
        let layer = weights.at("layers.0");
        let norm = |weights| self.stream_norm(weights);
        let spec = AttentionSpec { pattern: AttentionPattern::AfterFirst, ..self.spec.clone() };
        let sparse =
            &self.config.with_fields(json!({"mlp_only_layers": [], "decoder_sparse_step": 1}));
        let blocks = [
            Residual::new(norm(layer.at("input_layernorm"))?, self.attention(&spec, &layer)?),
            Residual::new(norm(layer.at("post_attention_layernorm"))?, mlp(sparse, 0, &layer)?),
        ];
        PredictionLayer::load(weights, spec.width, norm, blocks)
    }
}

pub(super) fn mlp(config: &Config, index: usize, layer: &Weights) -> Result<Box<dyn Layer>> {
    let weights = layer.at("mlp");
    feed_forward(config, &weights, index, |experts| with_shared_expert(experts, config, &weights))
}

fn prediction_weights(weights: &Weights) -> Result<Weights> {
    if !weights.mentions("mtp.fc.") {
        return Err(Error::model(
            "this checkpoint has no prediction layers (`mtp.*`). mlx-lm and mlx-vlm drop them; \
             `mlxcel convert` keeps Qwen3.5's from the original, and --draft-model takes them as a \
             `qwen3_5_mtp` checkpoint",
        ));
    }
    Ok(weights.at(weights.find(&["mtp", "language_model.mtp"], "fc.weight")))
}

/// Whether an MLX converter wrote these weights. Originals store most norm weights as `w − 1`, and
/// the converters add the 1. The only sign of that is that they also transpose `conv1d.weight`.
pub(super) fn is_converted(weights: &Weights, attends: &[bool]) -> bool {
    let first_linear = attends.iter().position(|attends| !attends).unwrap_or(0);
    let layer = weights.at("model.layers").at(first_linear);
    layer.shape_of("linear_attn.conv1d.weight").is_some_and(|shape| shape.last() == Some(&1))
}

fn with_shared_expert(experts: Experts, config: &Config, weights: &Weights) -> Result<Experts> {
    let shared = shared_expert(config, &weights.at("shared_expert"))?;
    let width = config.size("hidden_size")?;
    let gate = Linear::load(&weights.at("shared_expert_gate"), width, 1, false)?;
    Ok(experts.with_shared(Some(shared)).with_shared_gate(gate))
}

pub(crate) fn with_defaults(config: &Config) -> Result<Config> {
    let config = match config.model_type()?.as_str() {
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
    Ok(config.with_defaults(json!({
        "vocab_size": 248320, "hidden_size": 2048, "num_attention_heads": 16,
        "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
        "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "decoder_sparse_step": 1, "norm_topk_prob": true, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    })))
}
