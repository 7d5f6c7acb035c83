//! LFM3: LFM2's convolutions, with sliding layers, a gate on each head, and a norm after each block.

use mlxcel_core::layers::{
    Activation, AttentionSpec, Decoder, GateFunction, GatedConv, Layer, Layers, Mlp, MlpSpec, Norm,
    OutputGate, Residual, RopeSpec, layer_types,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::lfm2::MLP_NAMES;
use super::qwen::qwen3::normed_attention;

const CONV: &str = "conv";
const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

/// Loads LFM3.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config)?;
    let kinds =
        layer_types(config, "layer_types", [CONV, FULL, SLIDING], |index| match index % 4 {
            2 => FULL,
            0 if index > 0 => SLIDING,
            _ => CONV,
        })?;
    let mlp = MlpSpec {
        width: config.size("hidden_size")?,
        hidden: config.size("intermediate_size")?,
        activation: Activation::Silu,
        gated: true,
        bias: false,
    };
    let norm = |weights: Weights| Norm::rms(&weights, mlp.width, config.positive("rms_norm_eps")?);
    let block = |layer: &Weights, name: &str, body: Box<dyn Layer>| -> Result<Residual> {
        let block = Residual::new(norm(layer.at(format!("{name}_norm")))?, body);
        if !config.flag("use_sandwich_norm")? {
            return Ok(block);
        }
        Ok(block.with_output_norm(norm(layer.at(format!("post_{name}_norm")))?))
    };

    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    let mut context_length = config.length("max_position_embeddings")?;
    for kind in kinds {
        let layer = layers.begin();
        let mixer: Box<dyn Layer> = if kind == CONV {
            Box::new(GatedConv::load(config, &layer.at("conv"))?)
        } else {
            let rope = rope(config, kind)?;
            context_length = context_length.max(rope.context_length()?);
            let spec = attention_spec(config, kind)?.with_rope(&rope, weights)?;
            // transformers renames the published `gate_proj`, and some tools save its name.
            let gate = layer.at("self_attn").find(&["gate_proj", "g_proj"], "weight");
            Box::new(normed_attention(config, &spec, &layer.renamed(&[("g_proj", gate)]))?)
        };
        layers.push(block(&layer, "operator", mixer)?);
        let mlp = Mlp::load(&mlp, &layer.at("feed_forward").renamed(&MLP_NAMES))?;
        layers.push(block(&layer, "ffn", Box::new(mlp))?);
    }
    let norm = norm(weights.at("model.embedding_norm"))?;
    Decoder::new(config, embedding, layers, norm, head, context_length)
}

fn attention_spec(config: &Config, kind: &str) -> Result<AttentionSpec> {
    let window = config.maybe("sliding_window", Config::length)?.filter(|_| kind == SLIDING);
    let gate = OutputGate::ByHead(GateFunction::Sigmoid);
    let output_gate = config.flag("use_attention_gate")?.then_some(gate);
    let spec = AttentionSpec { output_gate, ..AttentionSpec::read(config)? };
    Ok(spec.with_bias(config.flag("attention_bias")?).with_window(window))
}

fn rope(config: &Config, kind: &str) -> Result<RopeSpec> {
    let mut rope = RopeSpec::of_layer_type(config, kind)?;
    match rope.rule()?.as_str() {
        "proportional" => {}
        // transformers then turns the whole head, whatever `partial_rotary_factor` says.
        "default" => rope.fraction = 1.0,
        _ => rope.parameters.only("partial_rotary_factor", 1.0)?,
    }
    Ok(rope)
}

fn with_defaults(config: &Config) -> Result<Config> {
    let config = config.clone().with_alias("norm_eps", "rms_norm_eps").with_defaults(json!({
        "vocab_size": 128000, "hidden_size": 2048, "intermediate_size": 7680,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 128, "max_position_embeddings": 128000, "norm_eps": 1e-5, "conv_L_cache": 7,
        "sliding_window": 256, "use_sandwich_norm": true, "use_attention_gate": true,
        "tie_word_embeddings": true, "rope_theta": 1e6,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        },
    }));
    Ok(config.with_fields(json!({"rms_norm_eps": config.positive("norm_eps")?})))
}
