//! Gemma 4's text model: sliding layers between wider global ones, and late layers that reuse
//! the KV cache of earlier ones.

use mlx_rs::Array;
use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Experts, Layer, Layers, Mlp, MlpSpec, Norm,
    PerLayerEmbedding, PerLayerGate, Residual, Router, SharedAttention,
};
use mlxcel_core::{Config, Result, Step, Weights};

use super::gemma3::layer_rope;
use super::gemma4_config::{LayerPlan, attention_spec, with_defaults};

/// Loads the text model of Gemma 4, dense or with experts.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config)?;
    config.only("use_bidirectional_attention", "vision")?;
    let plan @ LayerPlan { slides, kv_layers, has_per_layer_inputs } = &LayerPlan::read(config)?;
    let width = config.size("hidden_size")?;

    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for (index, &is_sliding) in slides.iter().enumerate() {
        let layer = layers.begin();
        let norm = |name: &str| rms_norm(config, &layer.at(name), width);
        let weights = layer.at("self_attn");
        let attention: Box<dyn Layer> = if index < *kv_layers {
            Box::new(attention(
                config,
                &attention_spec(config, &weights, index, is_sliding)?,
                &weights,
            )?)
        } else {
            let (source, spec) = plan.source(config, &weights, is_sliding)?;
            let norm = rms_norm(config, &weights.at("q_norm"), spec.head_dim)?;
            ["k_proj", "v_proj", "k_norm"].iter().for_each(|name| weights.ignore(name));
            Box::new(SharedAttention::load(&spec, source, norm, &weights)?)
        };
        layers.push(
            Residual::new(norm("input_layernorm")?, attention)
                .with_output_norm(norm("post_attention_layernorm")?),
        );
        let mut last = feed_forward(config, &layer, index >= *kv_layers)?;
        if *has_per_layer_inputs {
            layers.push(last);
            last = Residual::bare(PerLayerGate::load(config, &layer, index)?)
                .with_output_norm(norm("post_per_layer_input_norm")?);
        }
        layers.push(last.with_gain(layer.tensor("layer_scalar", &[1])?));
    }

    let stack = weights.at("model");
    let per_layer_inputs = has_per_layer_inputs.then(|| PerLayerEmbedding::load(config, &stack));
    let embedding = embedding.scaled_by((width as f32).sqrt());
    let head = head.capped_at(config.maybe("final_logit_softcapping", Config::positive)?);
    let norm = rms_norm(config, &stack.at("norm"), width)?;
    let context_length = layer_rope(config, "full_attention", "rope_theta")?.context_length()?;
    let decoder = Decoder::new(config, embedding, layers, norm, head, context_length)?;
    Ok(decoder.with_per_layer_embedding(per_layer_inputs.transpose()?))
}

pub(crate) fn rms_norm(config: &Config, weights: &Weights, width: i32) -> Result<Norm> {
    Norm::rms(weights, width, config.positive("rms_norm_eps")?)
}

fn attention(config: &Config, spec: &AttentionSpec, weights: &Weights) -> Result<Attention> {
    let norm = |name: &str| rms_norm(config, &weights.at(name), spec.head_dim);
    Ok(Attention::load(spec, weights)?
        .with_value_norm(Norm::weightless(weights, config.positive("rms_norm_eps")?))
        .with_head_norms(norm("q_norm")?, norm("k_norm")?))
}

pub(crate) fn feed_forward(
    config: &Config,
    layer: &Weights,
    reuses_keys: bool,
) -> Result<Residual> {
    let mut spec = MlpSpec::read(config, "hidden_activation")?;
    if reuses_keys && config.flag("use_double_wide_mlp")? {
        spec.hidden *= 2;
    }
    let norm = |name: &str| rms_norm(config, &layer.at(name), spec.width);
    let before = norm("pre_feedforward_layernorm")?;
    let dense = Mlp::load(&spec, &layer.at("mlp"))?;
    let block = if config.flag("enable_moe_block")? {
        let expert = MlpSpec::read_sized(config, "hidden_activation", "moe_intermediate_size")?;
        let router = Router::scaled_softmax(config, &layer.at("router"), "num_experts")?;
        let stacks = layer.renamed(&[("switch_mlp", "experts.switch_glu")]);
        let experts = Experts::load(router, &expert, &stacks)?
            .with_input_norm(norm("pre_feedforward_layernorm_2")?);
        let after_dense = norm("post_feedforward_layernorm_1")?;
        let after_experts = norm("post_feedforward_layernorm_2")?;
        Residual::bare(DenseAndExperts { before, dense, after_dense, experts, after_experts })
    } else {
        Residual::new(before, dense)
    };
    Ok(block.with_output_norm(norm("post_feedforward_layernorm")?))
}

/// A dense MLP and a mixture of experts side by side, each between its own norms.
struct DenseAndExperts {
    before: Norm,
    dense: Mlp,
    after_dense: Norm,
    experts: Experts,
    after_experts: Norm,
}

impl Layer for DenseAndExperts {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let dense =
            self.after_dense.forward(&self.dense.run(&self.before.forward(x)?, &step.lora())?)?;
        Ok(dense.add(self.after_experts.forward(&self.experts.forward(x, step)?)?)?)
    }
}
