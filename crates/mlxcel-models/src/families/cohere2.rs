//! Cohere2: one norm feeds attention and the MLP side by side, and only sliding layers have positions.

use mlxcel_core::layers::{
    Attention, AttentionSpec, Balancing, Decoder, Experts, Layer, Layers, Mlp, MlpSpec, Norm,
    Parallel, Residual, RopeSpec, Router, layers_of_type, sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::deepseek_v3::shared_experts;

/// Loads Command R7B and Command A.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config).with_fields(json!({"rms_norm_eps": null}));
    let period = config.maybe("sliding_window_pattern", Config::count)?.unwrap_or(4);
    let slides = sliding_layers(config, |index| (index + 1) % period != 0)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    cohere_like(config, weights, &slides, |_| false, |_, weights| Mlp::load(&mlp, weights))
}

/// Loads North Mini Code, which has experts after its first few layers.
pub(crate) fn load_moe(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config).with_defaults(json!({
        "head_dim": 128, "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": true,
        "expert_selection_fn": "softmax", "shared_expert_combination_strategy": "average",
        "first_k_dense_replace": 0, "prefix_dense_sliding_window_pattern": 1,
    }));
    let prefix = config.index("first_k_dense_replace")?;
    let prefix_period = config.count("prefix_dense_sliding_window_pattern")?;
    let period = config.count("sliding_window_pattern")?;
    let slides = sliding_layers(config, |index| {
        if index < prefix {
            (index + 1) % prefix_period != 0
        } else {
            (index - prefix + 1) % period != 0
        }
    })?;
    let is_dense =
        layers_of_type(config, "mlp_layer_types", ["dense", "sparse"], |index| index < prefix)?;
    let expert = MlpSpec::read(config, "hidden_act")?;
    let hidden = config.maybe("prefix_dense_intermediate_size", Config::size)?;
    let dense = MlpSpec { hidden: hidden.unwrap_or(expert.hidden), ..expert };
    let always_rotates = |index: usize| is_dense[index] && prefix_period == 1;
    cohere_like(
        config,
        weights,
        &slides,
        always_rotates,
        |index, weights| -> Result<Box<dyn Layer>> {
            Ok(if is_dense[index] {
                Box::new(Mlp::load(&dense, weights)?)
            } else {
                Box::new(experts(config, &expert, weights)?)
            })
        },
    )
}

/// `always_rotates` says whether a layer has positions even if it does not slide.
fn cohere_like<F: Layer + 'static>(
    config: &Config,
    weights: &Weights,
    slides: &[bool],
    always_rotates: impl Fn(usize) -> bool,
    feed_forward: impl Fn(usize, &Weights) -> Result<F>,
) -> Result<Decoder> {
    config.only("use_qk_norm", false)?;
    config.only("use_parallel_block", true)?;
    config.only("use_gated_activation", true)?;
    config.only("position_embedding_type", "rope_gptj")?;
    let mut rope = RopeSpec::read(config)?;
    rope.interleaved = true;
    let without_rope = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    let with_rope = without_rope.with_rope(&rope, weights)?;
    let window = config.maybe("sliding_window", Config::length)?;
    let width = without_rope.width;
    let norm = |weights: Weights| match config.maybe("rms_norm_eps", Config::positive)? {
        Some(epsilon) => Norm::rms(&weights, width, epsilon),
        None => Norm::layer(&weights, width, config.positive("layer_norm_eps")?, false),
    };

    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for (index, &slides) in slides.iter().enumerate() {
        let layer = layers.begin();
        let window = window.filter(|_| slides);
        let spec =
            if window.is_some() || always_rotates(index) { &with_rope } else { &without_rope };
        let attention = Attention::load(&spec.with_window(window), &layer.at("self_attn"))?;
        let both = Parallel(attention, feed_forward(index, &layer.at("mlp"))?);
        layers.push(Residual::new(norm(layer.at("input_layernorm"))?, both));
    }
    let head = head.scaled_by(config.positive("logit_scale")?);
    let norm = norm(weights.at("model.norm"))?;
    Decoder::new(config, embedding, layers, norm, head, rope.context_length()?)
}

fn experts(config: &Config, expert: &MlpSpec, weights: &Weights) -> Result<Experts> {
    let gate = &weights.at("gate");
    let router = match config.get::<String>("expert_selection_fn")?.as_str() {
        "softmax" => Router::softmax(config, gate, "num_experts", true)?,
        "sigmoid" if config.flag("norm_topk_prob")? => {
            Router::balanced(config, gate, config.count("num_experts")?, Balancing::default())?
        }
        "sigmoid" => Router::sigmoid(config, gate, "num_experts")?,
        _ => return Err(config.unsupported("expert_selection_fn")),
    };
    let shared = shared_experts(config, "num_shared_experts", expert, weights)?;
    let experts = Experts::load(router, expert, weights)?.with_shared(shared);
    match config.get::<String>("shared_expert_combination_strategy")?.as_str() {
        "sum" => Ok(experts),
        "average" => Ok(experts.averaged_with_shared()),
        _ => Err(config.unsupported("shared_expert_combination_strategy")),
    }
}

fn with_defaults(config: &Config) -> Config {
    config.clone().with_alias("sliding_window_pattern", "_sliding_window_pattern").with_defaults(
        json!({
            "vocab_size": 256000, "hidden_size": 8192, "intermediate_size": 22528,
            "num_hidden_layers": 40, "num_attention_heads": 64, "hidden_act": "silu",
            "max_position_embeddings": 8192, "layer_norm_eps": 1e-5, "logit_scale": 0.0625,
            "tie_word_embeddings": true, "sliding_window": 4096, "sliding_window_pattern": 4,
        }),
    )
}
