//! Gemma 2 and 3: a norm on both sides of every block, and sliding layers between global ones.

use mlx_rs::Dtype;
use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Layers, Mlp, MlpSpec, Norm, Residual, RopeSpec,
    sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

/// Loads Gemma 2.
pub(crate) fn load_gemma2(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config).with_defaults(json!({
        "vocab_size": 256000, "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
    }));
    let soft_cap = config.maybe("attn_logit_softcapping", Config::positive)?;
    let ropes = [RopeSpec::read(config)?, RopeSpec::read(config)?];
    gemma_like(config, weights, ropes, 2, |spec, weights| {
        Attention::load(&AttentionSpec { soft_cap, ..spec.clone() }, weights)
    })
}

/// Loads the text model of Gemma 3.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &gemma3_defaults(config);
    // transformers reads this field and then drops it, so neither meaning is safe to assume.
    config.only("attn_logit_softcapping", ())?;
    let ropes = [
        layer_rope(config, "full_attention", "rope_theta")?,
        layer_rope(config, "sliding_attention", "rope_local_base_freq")?,
    ];
    let period = config.maybe("sliding_window_pattern", Config::count)?.unwrap_or(6);
    gemma_like(config, weights, ropes, period, |spec, weights| {
        let norm = |name: &str| {
            Norm::rms_plus_one(
                &weights.at(name),
                spec.head_dim,
                config.positive("rms_norm_eps")?,
                1.0,
            )
        };
        Ok(Attention::load(spec, weights)?.with_head_norms(norm("q_norm")?, norm("k_norm")?))
    })
}

/// The RoPE of one type of layer. `rope_scaling` concerns the global layers only.
pub(crate) fn layer_rope(config: &Config, layer_type: &str, theta_key: &str) -> Result<RopeSpec> {
    let mut section = config
        .maybe("rope_scaling", Config::section)?
        .filter(|_| layer_type == "full_attention")
        .unwrap_or_else(|| Config::from_value(json!({})));
    if let Some(by_type) = config.maybe("rope_parameters", Config::section)? {
        section = section.with_defaults(by_type.get(layer_type)?);
    }
    let rope = RopeSpec::new(&section, config, theta_key)?;
    if rope.rule()? != "proportional" {
        rope.parameters.only("partial_rotary_factor", 1.0)?;
    }
    Ok(rope)
}

/// Every `period`th layer is global; `ropes` are for the global and the sliding layers.
fn gemma_like(
    config: &Config,
    weights: &Weights,
    ropes: [RopeSpec; 2],
    period: i32,
    attention: impl Fn(&AttentionSpec, &Weights) -> Result<Attention>,
) -> Result<Decoder> {
    config.only("use_bidirectional_attention", false)?;
    let mut spec = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    spec.scale = config.positive("query_pre_attn_scalar")?.powf(-0.5);
    let global = spec.with_rope(&ropes[0], weights)?;
    let local = spec
        .with_window(config.maybe("sliding_window", Config::length)?)
        .with_rope(&ropes[1], weights)?;
    let mlp = MlpSpec::read(config, "hidden_activation")?;

    // The residual stream outgrows f16. Only RMS norms consume it, and they ignore its scale, so it
    // is carried scaled down: each block's output shrinks, and so does each input norm's epsilon.
    let shrink = if weights.dtype() == Dtype::Float16 { 1.0 / 64.0 } else { 1.0 };
    let epsilon = config.positive("rms_norm_eps")?;
    let input_norm =
        |weights: Weights| Norm::rms_plus_one(&weights, mlp.width, epsilon * shrink * shrink, 1.0);
    let output_norm = |weights: Weights| Norm::rms_plus_one(&weights, mlp.width, epsilon, shrink);

    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for slides in sliding_layers(config, |index| (index + 1) % period != 0)? {
        let layer = layers.begin();
        let attention = attention(if slides { &local } else { &global }, &layer.at("self_attn"))?;
        layers.push(
            Residual::new(input_norm(layer.at("input_layernorm"))?, attention)
                .with_output_norm(output_norm(layer.at("post_attention_layernorm"))?),
        );
        layers.push(
            Residual::new(
                input_norm(layer.at("pre_feedforward_layernorm"))?,
                Mlp::load(&mlp, &layer.at("mlp"))?,
            )
            .with_output_norm(output_norm(layer.at("post_feedforward_layernorm"))?),
        );
    }
    let embedding = embedding.scaled_by((mlp.width as f32).sqrt());
    let head = head.capped_at(config.maybe("final_logit_softcapping", Config::positive)?);
    let decoder = Decoder::new(
        config,
        embedding,
        layers,
        input_norm(weights.at("model.norm"))?,
        head,
        ropes[0].context_length()?,
    )?;
    Ok(decoder.with_stream_scale(shrink))
}

pub(crate) fn gemma3_defaults(config: &Config) -> Config {
    with_defaults(config)
        .with_alias("sliding_window_pattern", "_sliding_window_pattern")
        .with_defaults(json!({
            "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6,
        }))
}

fn with_defaults(config: &Config) -> Config {
    config.with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
    }))
}
