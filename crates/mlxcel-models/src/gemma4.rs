//! Gemma 4's text model: sliding layers between wider global ones, and late layers that keep nothing.

use mlx_rs::Array;
use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Embedding, Experts, Head, ImageSight, Layer, Mlp, MlpSpec,
    Norm, PerLayerEmbedding, PerLayerGate, Residual, Router, SharedAttention, sliding_layers,
};
use mlxcel_core::{Config, Result, Step, Weights};
use serde_json::{Value, json};

use crate::gemma::layer_rope;

const UNIFIED: &str = "gemma4_unified_text";

/// The text model of Gemma 4, dense or with experts.
pub struct Gemma4TextModel(pub(crate) Decoder);

impl Gemma4TextModel {
    /// Builds the model that `config` describes from `weights`.
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let config = &with_defaults(config)?;
        config.only("use_bidirectional_attention", "vision")?;
        let mut slides = sliding_layers(config, |index| (index + 1) % 6 != 0)?;
        *slides.last_mut().expect("a model has layers") = false;
        let writers = slides.len().saturating_sub(config.index("num_kv_shared_layers")? as usize);
        let has_own_inputs = config.maybe("hidden_size_per_layer_input", Config::index)? > Some(0);
        let blocks_per_layer = if has_own_inputs { 3 } else { 2 };
        let width = config.size("hidden_size")?;

        let mut blocks = Vec::new();
        for (index, &is_sliding) in slides.iter().enumerate() {
            let layer = weights.at("model.layers").at(index);
            let norm = |name: &str| rms_norm(config, &layer.at(name), width);
            let weights = layer.at("self_attn");
            let attention: Box<dyn Layer> = if index < writers {
                Box::new(attention(
                    config,
                    &attention_spec(config, &weights, index, is_sliding)?,
                    &weights,
                )?)
            } else {
                let source = slides[..writers].iter().rposition(|&own| own == is_sliding);
                let source = source.ok_or_else(|| {
                    config.invalid("num_kv_shared_layers", "leaves a layer with no keys to reuse")
                })?;
                let spec = attention_spec(config, &weights, source, is_sliding)?;
                let norm = rms_norm(config, &weights.at("q_norm"), spec.head_dim)?;
                ["k_proj", "v_proj", "k_norm"].iter().for_each(|name| weights.ignore(name));
                Box::new(SharedAttention::load(&spec, source * blocks_per_layer, norm, &weights)?)
            };
            blocks.push(
                Residual::new(norm("input_layernorm")?, attention)
                    .with_output_norm(norm("post_attention_layernorm")?),
            );
            let mut last = feed_forward(config, &layer, index >= writers)?;
            if has_own_inputs {
                blocks.push(last);
                last = Residual::bare(PerLayerGate::load(config, &layer, index)?)
                    .with_output_norm(norm("post_per_layer_input_norm")?);
            }
            blocks.push(last.with_gain(layer.tensor("layer_scalar", &[1])?));
        }

        let stack = weights.at("model");
        let own_inputs = has_own_inputs.then(|| PerLayerEmbedding::load(config, &stack));
        let mut embedding =
            Embedding::load(config, &stack.at("embed_tokens"))?.scaled_by((width as f32).sqrt());
        let head = Head::load(config, &weights.at("lm_head"), &mut embedding)?
            .capped_at(config.maybe("final_logit_softcapping", Config::positive)?);
        let norm = rms_norm(config, &stack.at("norm"), width)?;
        let context_length =
            layer_rope(config, "full_attention", "rope_theta")?.context_length()?;
        let decoder = Decoder::new(config, embedding, blocks, norm, head, context_length)?;
        Ok(Self(decoder.with_per_layer_embedding(own_inputs.transpose()?)))
    }
}

fn rms_norm(config: &Config, weights: &Weights, width: i32) -> Result<Norm> {
    Norm::rms(weights, width, config.positive("rms_norm_eps")?)
}

fn attention_spec(
    config: &Config,
    weights: &Weights,
    index: usize,
    is_sliding: bool,
) -> Result<AttentionSpec> {
    let own = AttentionSpec::read(&config.with_fields(head_sizes(config, index, is_sliding)?))?;
    let image_sight = match (config.model_type()? == UNIFIED, is_sliding) {
        (true, _) => ImageSight::Whole,
        (false, true) => ImageSight::Ahead,
        (false, false) => ImageSight::Causal,
    };
    let values_are_keys = config.flag("attention_k_eq_v")? && !is_sliding;
    let layer_type = if is_sliding { "sliding_attention" } else { "full_attention" };
    AttentionSpec { scale: 1.0, image_sight, values_are_keys, ..own }
        .with_bias(config.flag("attention_bias")?)
        .with_window(Some(config.length("sliding_window")?).filter(|_| is_sliding))
        .with_rope(&layer_rope(config, layer_type, "rope_theta")?, weights)
}

/// The fields that a layer overrides. transformers saves them by layer, and the Hub's configs by type.
fn head_sizes(config: &Config, index: usize, is_sliding: bool) -> Result<Value> {
    if let Some(by_layer) = config.maybe("per_layer_config", Config::section)? {
        let key = by_layer.keys().find(|key| key.parse() == Ok(index));
        return key.map_or(Ok(Value::Null), |key| by_layer.get(key));
    }
    if is_sliding {
        return Ok(Value::Null);
    }
    let mut sizes = json!({"head_dim": config.count("global_head_dim")?});
    let key_heads = config.maybe("num_global_key_value_heads", Config::count)?;
    if key_heads.is_some() && config.flag("attention_k_eq_v")? {
        sizes["num_key_value_heads"] = key_heads.into();
    }
    Ok(sizes)
}

fn attention(config: &Config, spec: &AttentionSpec, weights: &Weights) -> Result<Attention> {
    let norm = |name: &str| rms_norm(config, &weights.at(name), spec.head_dim);
    Attention::load(spec, weights)?
        .with_value_norm(Norm::weightless(weights, config.positive("rms_norm_eps")?))
        .with_head_norms(norm("q_norm")?, norm("k_norm")?)
}

fn feed_forward(config: &Config, layer: &Weights, reuses_keys: bool) -> Result<Residual> {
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

/// Two networks side by side, each between norms of its own.
struct DenseAndExperts {
    before: Norm,
    dense: Mlp,
    after_dense: Norm,
    experts: Experts,
    after_experts: Norm,
}

impl Layer for DenseAndExperts {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let dense = self.after_dense.forward(&self.dense.run(&self.before.forward(x)?)?)?;
        Ok(dense.add(self.after_experts.forward(&self.experts.forward(x, step)?)?)?)
    }
}

fn with_defaults(config: &Config) -> Result<Config> {
    let own = if config.model_type()? == UNIFIED {
        json!({"max_position_embeddings": 262144, "sliding_window": 1024})
    } else {
        json!({"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256})
    };
    Ok(config.clone().with_alias("num_experts_per_tok", "top_k_experts").with_defaults(own).with_defaults(json!({
        "vocab_size": 262144, "vocab_size_per_layer_input": 262144, "hidden_size": 2304,
        "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "rms_norm_eps": 1e-6,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "num_kv_shared_layers": 0,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })))
}
