//! Muse Glimmer: Gemma 2's four norms, a gate on attention's output, and layers without positions.

use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Embedding, GateFunction, Head, Layer, Layers, Mlp, MlpSpec,
    Norm, OutputGate, Residual, RopeSpec, sliding_layers,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

/// Loads Muse Glimmer's text model.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968,
        "num_hidden_layers": 52, "num_attention_heads": 32, "num_key_value_heads": 2,
        "head_dim": 128, "hidden_activation": "silu", "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "sliding_window": 2048,
        "final_logit_softcapping": 20.0, "qk_scale_factor": 3.87,
        "output_multiplier": 0.19611613513818404,
    }));
    let rope = RopeSpec::read(config)?;
    let mut plain = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    plain.output_gate = Some(OutputGate::ByFeature(GateFunction::Sigmoid));
    // In the scores' scale, this factor on the queries is never rounded to 16 bits.
    plain.scale *= config.positive("qk_scale_factor")?;
    let rotating = plain.with_rope(&rope, weights)?;
    let window = config.length("sliding_window")?;
    let mlp = MlpSpec::read(config, "hidden_activation")?;
    let (epsilon, output_epsilon) =
        (config.positive("rms_norm_eps")?, config.positive("post_norm_eps")?);
    let weightless = || Norm::weightless(weights, epsilon);
    let block = |layer: &Weights, [before, after]: [&str; 2], body: Box<dyn Layer>| -> Result<_> {
        let norm =
            |name: &str, epsilon| Norm::rms_plus_one(&layer.at(name), mlp.width, epsilon, 1.0);
        Ok(Residual::new(norm(before, epsilon)?, body)
            .with_output_norm(norm(after, output_epsilon)?))
    };

    let count = config.count("num_hidden_layers")?;
    let is_local = |index: i32| (count - 1 - index) % 4 != 0;
    let rotates = rotating_layers(config, count, is_local)?;
    let mut embedding =
        Embedding::load_normed(config, &weights.at("model.embed_tokens"), weightless())?;
    let head = Head::load(config, &weights.at("lm_head"), &mut embedding)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for (slides, rotates) in sliding_layers(config, is_local)?.into_iter().zip(rotates) {
        let layer = &layers.begin();
        let spec = if rotates { &rotating } else { &plain }.with_window(slides.then_some(window));
        let attention =
            Attention::load(&spec, &layer.at("self_attn").renamed(&[("g_proj", "gate_proj")]))?
                .with_head_norms(weightless(), weightless());
        layers.push(block(
            layer,
            ["input_layernorm", "post_attention_layernorm"],
            Box::new(attention),
        )?);
        let mlp = Box::new(Mlp::load(&mlp, &layer.at("mlp"))?);
        layers.push(block(
            layer,
            ["pre_feedforward_layernorm", "post_feedforward_layernorm"],
            mlp,
        )?);
    }
    let head = head
        .scaled_by(config.positive("output_multiplier")?)
        .capped_at(Some(config.positive("final_logit_softcapping")?));
    let norm = Norm::rms(&weights.at("model.norm"), mlp.width, epsilon)?;
    Decoder::new(config, embedding, layers, norm, head, rope.context_length()?)
}

/// Whether each layer has RoPE. As in transformers, `layer_rope_theta` says no more than that.
fn rotating_layers(
    config: &Config,
    count: i32,
    by_default: impl Fn(i32) -> bool,
) -> Result<Vec<bool>> {
    match config.optional::<Vec<f64>>("layer_rope_theta")? {
        None => Ok((0..count).map(by_default).collect()),
        Some(bases) if bases.len() == count as usize => {
            Ok(bases.iter().map(|&base| base != 0.0).collect())
        }
        Some(bases) => Err(config.invalid(
            "layer_rope_theta",
            format!("has {} entries for {count} layers", bases.len()),
        )),
    }
}
