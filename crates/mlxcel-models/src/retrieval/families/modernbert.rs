//! ModernBERT: RoPE, gated MLPs, norms on the inputs, and a window in two layers of three.

use mlxcel_core::layers::{
    AttentionSpec, Embedding, Encoder, EncoderAttention, EncoderBlock, EncoderPattern, Mlp,
    MlpSpec, Norm, NormPlacement, RopeSpec, sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use crate::retrieval::dense::{Dense, Function};
use crate::retrieval::embeddings::Embeddings;
use crate::retrieval::output::Output;

pub(super) fn with_defaults(config: &Config) -> Result<Config> {
    Ok(config.clone().with_alias("dtype", "torch_dtype").with_defaults(json!({
        "dtype": "float32", "vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152,
        "num_hidden_layers": 22, "num_attention_heads": 12, "hidden_activation": "gelu",
        "max_position_embeddings": 8192, "norm_eps": 1e-5, "local_attention": 128,
        "global_attn_every_n_layers": 3, "global_rope_theta": 1.6e5, "local_rope_theta": 1e4,
    })))
}

pub(super) fn load(config: &Config, weights: &Weights) -> Result<(Embeddings, Encoder)> {
    // The pretraining head is not used.
    for head in ["head", "decoder"] {
        weights.ignore(head);
    }
    let has_prefix = weights.has("model.embeddings.tok_embeddings.weight");
    let weights = &if has_prefix { weights.at("model") } else { weights.clone() };
    let spec = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    let global = spec.with_rope(&rope(config, "full_attention", "global_rope_theta")?, weights)?;
    let local = spec.with_rope(&rope(config, "sliding_attention", "local_rope_theta")?, weights)?;
    let window = EncoderPattern::Window(config.length("local_attention")? / 2);
    let mlp =
        MlpSpec { bias: config.flag("mlp_bias")?, ..MlpSpec::read(config, "hidden_activation")? };

    let period = config.count("global_attn_every_n_layers")?;
    let mut blocks = Vec::new();
    for (index, slides) in
        sliding_layers(config, |index| index % period != 0)?.into_iter().enumerate()
    {
        let layer = weights.at("layers").at(index);
        let (spec, pattern) =
            if slides { (&local, window) } else { (&global, EncoderPattern::Bidirectional) };
        let attention = layer.at("attn").renamed(&[("qkv_proj", "Wqkv"), ("o_proj", "Wo")]);
        let feed_forward = layer.at("mlp").renamed(&[("gate_up_proj", "Wi"), ("down_proj", "Wo")]);
        let mlp_norm = norm(config, layer.at("mlp_norm"))?;
        blocks.push(EncoderBlock {
            attention: EncoderAttention::load(spec, pattern, &attention)?,
            mlp: Mlp::load(&mlp, &feed_forward)?,
            norms: match index {
                0 => NormPlacement::MlpInput(mlp_norm),
                _ => NormPlacement::Input([norm(config, layer.at("attn_norm"))?, mlp_norm]),
            },
        });
    }
    let embeddings = Embeddings {
        norm: Some(norm(config, weights.at("embeddings.norm"))?),
        ..Embeddings::of_words(Embedding::load(config, &weights.at("embeddings.tok_embeddings"))?)
    };
    Ok((
        embeddings,
        Encoder::new(blocks, Some(norm(config, weights.at("final_norm"))?), &mlp, weights),
    ))
}

pub(super) fn classifier(
    config: &Config,
    weights: &Weights,
    last: Function,
) -> Result<Vec<Output>> {
    config.only("classifier_activation", "gelu")?;
    let (width, bias) = (config.size("hidden_size")?, config.flag("classifier_bias")?);
    Ok(vec![
        Output::Dense(Dense::load(
            &weights.at("head.dense"),
            [width, width],
            bias,
            Function::Gelu,
        )?),
        Output::Norm(norm(config, weights.at("head.norm"))?),
        Output::Dense(Dense::load(&weights.at("classifier"), [width, 1], true, last)?),
    ])
}

fn norm(config: &Config, weights: Weights) -> Result<Norm> {
    let (width, epsilon) = (config.size("hidden_size")?, config.positive("norm_eps")?);
    Norm::layer(&weights, width, epsilon, config.flag("norm_bias")?)
}

/// The RoPE of one type of layer. `rope_scaling` concerns both.
fn rope(config: &Config, layer_type: &str, theta_key: &str) -> Result<RopeSpec> {
    let by_type = config.raw("rope_parameters").map(|by_type| by_type[layer_type].clone());
    let scaling = config.raw("rope_scaling").cloned();
    let section =
        Config::from_value(scaling.unwrap_or_default()).with_defaults(by_type.unwrap_or_default());
    let rope = RopeSpec::new(&section, config, theta_key)?;
    rope.parameters.only("partial_rotary_factor", 1.0)?;
    Ok(rope)
}
