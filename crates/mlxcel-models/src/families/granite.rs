//! Granite: Llama with four multipliers, and optionally experts and Mamba-2 layers.

use mlx_rs::Dtype;
use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Experts, Layer, Layers, Mamba2, Mamba2Spec, Mlp, MlpSpec,
    Norm, Residual, RopeSpec, Router, layers_of_type, named_activation,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::llama::llama3::with_defaults;

/// Loads Granite 3 and 4: dense, with experts, or hybrid.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let model_type = config.model_type()?;
    let config = config.clone().with_alias("layer_types", "layers_block_type");
    let config = &with_defaults(&config, "llama").with_defaults(json!({
        "embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0,
        "logits_scaling": 1.0, "num_local_experts": 8, "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_d_head": "auto",
        "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2,
        "mamba_conv_bias": true,
    }));
    let is_hybrid = model_type == "granitemoehybrid";
    let rope = RopeSpec::read(config)?;
    let mut attention = AttentionSpec::read(config)?.with_bias(config.flag("attention_bias")?);
    attention.scale = config.positive("attention_multiplier")?;
    let positions = config.optional::<String>("position_embedding_type")?;
    if !is_hybrid || positions.as_deref() == Some("rope") {
        attention = attention.with_rope(&rope, weights)?;
    }

    // Granite multiplies each block's output by `residual_multiplier`. Dividing the residual stream
    // by it instead saves an operation a block, since only norms consume the stream, and its scale
    // affects only their epsilon. Not in `f16`: a real model's stream would reach 39,000.
    let multiplier = config.positive("residual_multiplier")?;
    let divisor = if weights.dtype() == Dtype::Float16 { 1.0 } else { multiplier };
    let epsilon = config.positive("rms_norm_eps")? / divisor.powi(2);
    let norm = |weights: Weights| Norm::rms(&weights, attention.width, epsilon);

    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for is_mamba in mamba_layers(config, is_hybrid)? {
        let layer = layers.begin();
        let mixer: Box<dyn Layer> = if is_mamba {
            Box::new(Mamba2::load(&mamba_spec(config)?, &layer.at("mamba"))?)
        } else {
            Box::new(Attention::load(&attention, &layer.at("self_attn"))?)
        };
        let network = feed_forward(config, &model_type, &layer)?;
        for (name, body) in [("input_layernorm", mixer), ("post_attention_layernorm", network)] {
            let block = Residual::new(norm(layer.at(name))?, body);
            layers.push(block.with_update_scale(multiplier / divisor));
        }
    }
    let head = head.scaled_by(config.positive("logits_scaling")?.recip());
    let norm = norm(weights.at("model.norm"))?;
    let decoder = Decoder::new(config, embedding, layers, norm, head, rope.context_length()?)?;
    Ok(decoder.with_stream_scale(config.positive("embedding_multiplier")? / divisor))
}

fn mamba_layers(config: &Config, is_hybrid: bool) -> Result<Vec<bool>> {
    if !is_hybrid {
        return Ok(vec![false; config.count("num_hidden_layers")? as usize]);
    }
    let named = |kinds| layers_of_type(config, "layer_types", kinds, |_| true);
    // The second pair is how transformers 5 spells them.
    named(["mamba", "attention"]).or_else(|_| named(["linear_attention", "full_attention"]))
}

fn mamba_spec(config: &Config) -> Result<Mamba2Spec> {
    let (width, heads) = (config.size("hidden_size")?, config.count("mamba_n_heads")?);
    let mut config = config.clone();
    if config.raw("mamba_d_head").is_some_and(|size| size == "auto") {
        let inner = i64::from(width) * i64::from(config.count("mamba_expand")?);
        config = config.with_fields(json!({"mamba_d_head": inner / i64::from(heads)}));
    }
    Ok(Mamba2Spec {
        width,
        heads,
        head_dim: config.count("mamba_d_head")?,
        groups: Mamba2Spec::read_groups(&config, "mamba_n_groups", heads)?,
        state_size: config.count("mamba_d_state")?,
        conv_size: config.count("mamba_d_conv")?,
        conv_bias: config.flag("mamba_conv_bias")?,
        bias: config.flag("mamba_proj_bias")?,
        activation: named_activation(&config, "hidden_act")?,
        dt_limit: config.optional("time_step_limit")?.unwrap_or([0.0, f32::INFINITY]),
        epsilon: config.positive("rms_norm_eps")?,
    })
}

fn feed_forward(config: &Config, model_type: &str, layer: &Weights) -> Result<Box<dyn Layer>> {
    let spec = MlpSpec::read(config, "hidden_act")?;
    let experts = || {
        let mixture = layer.at("block_sparse_moe");
        let gate = mixture.at(mixture.find(&["router.layer", "router"], "weight"));
        Experts::load(Router::softmax(config, &gate, "num_local_experts", true)?, &spec, &mixture)
    };
    let shared_spec = || MlpSpec::read_sized(config, "hidden_act", "shared_intermediate_size");
    let names = [("gate_up_proj", "input_linear"), ("down_proj", "output_linear")];
    let shared = layer.at("shared_mlp").renamed(&names);
    Ok(match model_type {
        "granitemoe" => Box::new(experts()?),
        "granitemoehybrid" if config.index("num_local_experts")? > 0 => {
            Box::new(experts()?.with_shared(Some(Mlp::load(&shared_spec()?, &shared)?)))
        }
        "granitemoehybrid" => {
            // Without experts, mlx-lm's conversions call the shared MLP `mlp`, as Llama does.
            let mlp = if shared.has("down_proj.weight") { shared } else { layer.at("mlp") };
            Box::new(Mlp::load(&shared_spec()?, &mlp)?)
        }
        _ => {
            let spec = MlpSpec { bias: config.flag("mlp_bias")?, ..spec };
            Box::new(Mlp::load(&spec, &layer.at("mlp"))?)
        }
    })
}
