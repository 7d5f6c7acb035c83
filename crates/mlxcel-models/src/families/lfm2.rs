//! LFM2: gated short convolutions, with attention in a few layers.

use mlx_rs::Dtype;
use mlxcel_core::layers::{
    Activation, AttentionSpec, Balancing, Decoder, Experts, GatedConv, Layer, Mlp, MlpSpec,
    RopeSpec, Router, layers_of_type,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::llama::llama3::llama_like;
use super::qwen::qwen3::normed_attention;

pub(super) const MLP_NAMES: [(&str, &str); 3] =
    [("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")];

/// Loads LFM2 and LFM2.5, dense or with experts.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let has_experts = config.model_type()? == "lfm2_moe";
    let config = &with_defaults(config, has_experts)?;
    let weights = &weights.renamed(&[
        ("model.norm", "model.embedding_norm"),
        ("input_layernorm", "operator_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("q_norm", "q_layernorm"),
        ("k_norm", "k_layernorm"),
        ("o_proj", "out_proj"),
    ]);
    let rope = RopeSpec::read(config)?;
    let attention = AttentionSpec::read(config)?.with_rope(&rope, weights)?;
    let listed: Option<Vec<i32>> = config.optional("full_attn_idxs")?;
    let is_listed = |index| listed.as_ref().is_none_or(|listed| listed.contains(&index));
    let attends = layers_of_type(config, "layer_types", ["full_attention", "conv"], is_listed)?;
    let mlp = MlpSpec {
        width: attention.width,
        hidden: if has_experts { config.size("intermediate_size")? } else { implied_size(config)? },
        activation: Activation::Silu,
        gated: true,
        bias: false,
    };

    llama_like(config, weights, &rope, |index, layer| {
        let mixer: Box<dyn Layer> = if attends[index] {
            Box::new(normed_attention(config, &attention, layer)?)
        } else {
            Box::new(GatedConv::load(config, &layer.at("conv"))?)
        };
        let weights = layer.at("feed_forward");
        let feed_forward: Box<dyn Layer> =
            if has_experts && index >= config.index("num_dense_layers")? as usize {
                Box::new(experts(config, mlp, &weights)?)
            } else if has_experts && !weights.has("w1.weight") {
                // mlx-lm gives `w1`, `w2` and `w3` Llama's names, but only in models with experts.
                Box::new(Mlp::load(&mlp, &weights)?)
            } else {
                Box::new(Mlp::load(&mlp, &weights.renamed(&MLP_NAMES))?)
            };
        Ok((mixer, feed_forward))
    })
}

/// The hidden size of a dense model's MLP. The config states the size of an ungated MLP, and the
/// model has a gated one with about as many weights.
fn implied_size(config: &Config) -> Result<i32> {
    let stated = match config.maybe("block_ff_dim", Config::size)? {
        Some(size) => size,
        None => config.size("intermediate_size")?,
    };
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    let mut size = f64::from(2 * stated / 3);
    if let Some(factor) = config.optional::<f64>("block_ffn_dim_multiplier")? {
        let multiple = f64::from(config.size("block_multiple_of")?);
        size = ((factor * size).trunc() / multiple).ceil() * multiple;
    }
    const NAME: &str = "block_ff_dim, once adjusted,";
    config.with_fields(json!({NAME: size})).size(NAME)
}

fn experts(config: &Config, mlp: MlpSpec, weights: &Weights) -> Result<Experts> {
    let count = config.count("num_experts")?;
    let bias = || weights.tensor_as("expert_bias", &[count], Dtype::Float32);
    let balancing = Balancing {
        bias: config.flag("use_expert_bias")?.then(bias).transpose()?,
        epsilon: config.flag("norm_topk_prob")?.then_some(1e-6),
        factor: config.positive("routed_scaling_factor")?,
        ..Balancing::default()
    };
    let router = Router::balanced(config, &weights.at("gate"), count, balancing)?;
    Experts::load(
        router,
        &MlpSpec { hidden: config.size("moe_intermediate_size")?, ..mlp },
        weights,
    )
}

fn with_defaults(config: &Config, has_experts: bool) -> Result<Config> {
    let by_variant = if has_experts {
        json!({
            "hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792,
            "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4,
            "use_expert_bias": true, "norm_topk_prob": true, "routed_scaling_factor": 1.0,
        })
    } else {
        json!({
            "hidden_size": 2560, "intermediate_size": 12288, "block_auto_adjust_ff_dim": true,
            "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
        })
    };
    let config = config.with_defaults(by_variant).with_defaults(json!({
        "vocab_size": 65536, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6,
        "norm_eps": 1e-5, "conv_L_cache": 3, "tie_word_embeddings": true,
    }));
    let is_tied = config.optional("tie_embedding")?.unwrap_or(config.flag("tie_word_embeddings")?);
    let epsilon = config.positive("norm_eps")?;
    Ok(config.with_fields(json!({"tie_word_embeddings": is_tied, "rms_norm_eps": epsilon})))
}
