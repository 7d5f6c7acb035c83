//! Jamba: Mamba-1 with an attention layer now and then, and experts in some layers.

use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Experts, Layers, Mamba1, Mamba1Spec, Mlp, MlpSpec, Norm,
    Residual, Router,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

/// Loads Jamba.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config =
        &config.clone().with_alias("num_experts", "num_local_experts").with_defaults(json!({
            "vocab_size": 65536, "hidden_size": 4096, "intermediate_size": 14336,
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
            "hidden_act": "silu", "max_position_embeddings": 262144, "rms_norm_eps": 1e-6,
            "num_experts": 16, "num_experts_per_tok": 2, "expert_layer_period": 2,
            "expert_layer_offset": 1, "attn_layer_period": 8, "attn_layer_offset": 4,
            "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_dt_rank": "auto",
            "mamba_conv_bias": true,
        }));
    config.only("sliding_window", ())?;
    let attention = AttentionSpec::read(config)?;
    let mlp = MlpSpec::read(config, "hidden_act")?;
    let mamba = mamba_spec(config, &mlp)?;
    let attends = schedule(config, "attn")?;
    let routes = schedule(config, "expert")?;
    let has_experts = config.count("num_experts")? > 1;
    let norm = |weights: Weights| Norm::rms(&weights, mamba.width, mamba.epsilon);

    let (embedding, head) = Decoder::load_ends(config, weights)?;
    let mut layers = Layers::new(weights.at("model.layers"));
    for index in 0..config.count("num_hidden_layers")? {
        let layer = layers.begin();
        let before = norm(layer.at("input_layernorm"))?;
        layers.push(if attends(index) {
            Residual::new(before, Attention::load(&attention, &layer.at("self_attn"))?)
        } else {
            Residual::new(before, Mamba1::load(&mamba, &layer.at("mamba"))?)
        });
        let before = norm(layer.at("pre_ff_layernorm"))?;
        let weights = layer.at("feed_forward");
        layers.push(if has_experts && routes(index) {
            let router = Router::softmax(config, &weights.at("router"), "num_experts", false)?;
            Residual::new(before, Experts::load(router, &mlp, &weights)?)
        } else {
            Residual::new(before, Mlp::load(&mlp, &weights)?)
        });
    }
    let norm = norm(weights.at("model.final_layernorm"))?;
    Decoder::new(config, embedding, layers, norm, head, config.length("max_position_embeddings")?)
}

/// A test of whether a layer has `kind` (`attn` or `expert`), which recurs with a period and an offset.
fn schedule(config: &Config, kind: &str) -> Result<impl Fn(i32) -> bool + use<>> {
    let offset_key = format!("{kind}_layer_offset");
    let period = config.count(&format!("{kind}_layer_period"))?;
    let offset = config.index(&offset_key)?;
    if offset >= period {
        return Err(config.invalid(
            &offset_key,
            format!("is {offset}, but must be below the period of {period}"),
        ));
    }
    Ok(move |index| index % period == offset)
}

fn mamba_spec(config: &Config, mlp: &MlpSpec) -> Result<Mamba1Spec> {
    let automatic_rank = config.raw("mamba_dt_rank").is_some_and(|rank| rank == "auto");
    Ok(Mamba1Spec {
        width: mlp.width,
        inner: mlp.width.saturating_mul(config.count("mamba_expand")?).min(1 << 29),
        state_size: config.count("mamba_d_state")?,
        dt_rank: if automatic_rank {
            (mlp.width + 15) / 16
        } else {
            config.size("mamba_dt_rank")?
        },
        conv_size: config.count("mamba_d_conv")?,
        conv_bias: config.flag("mamba_conv_bias")?,
        bias: config.flag("mamba_proj_bias")?,
        activation: mlp.activation,
        epsilon: config.positive("rms_norm_eps")?,
    })
}
