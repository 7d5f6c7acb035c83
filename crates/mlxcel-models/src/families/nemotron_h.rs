//! Nemotron-H: each layer is one of Mamba-2, attention without positions, an MLP, or experts.

use mlxcel_core::layers::{
    Attention, AttentionSpec, Decoder, Embedding, Experts, Head, Layers, Linear, Mamba2,
    Mamba2Spec, Mlp, MlpSpec, Norm, Residual, Router, named_activation,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

enum Mixer {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

/// Loads Nemotron-H and the Nemotron Nano models built on it.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config);
    config.only("attention_bias", false)?;
    config.only("sliding_window", ())?;
    let attention = AttentionSpec::read(config)?;
    let mamba = mamba_spec(config)?;
    let mlp = MlpSpec {
        gated: false,
        bias: config.flag("mlp_bias")?,
        ..MlpSpec::read(config, "mlp_hidden_act")?
    };
    let norm = |weights: Weights| Norm::rms(&weights, mamba.width, mamba.epsilon);

    // transformers 5 calls the backbone `model`.
    let backbone =
        weights.at(if weights.has("model.norm_f.weight") { "model" } else { "backbone" });
    let mut embedding = Embedding::load(config, &backbone.at("embeddings"))?;
    let head = Head::load(config, &weights.at("lm_head"), &mut embedding)?;
    let mut layers = Layers::new(backbone.at("layers"));
    for mixer in mixers(config)? {
        let layer = layers.begin();
        let norm = norm(layer.at("norm"))?;
        let weights = layer.at("mixer");
        layers.push(match mixer {
            Mixer::Mamba => Residual::new(norm, Mamba2::load(&mamba, &weights)?),
            Mixer::Attention => Residual::new(norm, Attention::load(&attention, &weights)?),
            Mixer::Mlp => Residual::new(norm, Mlp::load(&mlp, &weights)?),
            Mixer::Experts => Residual::new(norm, experts(config, mlp, &weights)?),
        });
    }
    Decoder::new(
        config,
        embedding,
        layers,
        norm(backbone.at("norm_f"))?,
        head,
        config.length("max_position_embeddings")?,
    )
}

fn mixers(config: &Config) -> Result<Vec<Mixer>> {
    let (key, names): (_, Vec<String>) = match config.optional("layers_block_type")? {
        Some(names) => ("layers_block_type", names),
        None => (
            "hybrid_override_pattern",
            config.get::<String>("hybrid_override_pattern")?.chars().map(String::from).collect(),
        ),
    };
    if !(1..=4096).contains(&names.len()) {
        return Err(config.invalid(key, format!("has {} layers", names.len())));
    }
    let mixer = |name: &String| match name.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Mixer::Mamba),
        "*" | "attention" | "full_attention" => Ok(Mixer::Attention),
        "-" | "mlp" => Ok(Mixer::Mlp),
        "E" | "moe" => Ok(Mixer::Experts),
        _ => Err(config.unsupported(key)),
    };
    names.iter().map(mixer).collect()
}

fn mamba_spec(config: &Config) -> Result<Mamba2Spec> {
    let heads = config.count("mamba_num_heads")?;
    Ok(Mamba2Spec {
        width: config.size("hidden_size")?,
        heads,
        head_dim: config.count("mamba_head_dim")?,
        groups: Mamba2Spec::read_groups(config, "n_groups", heads)?,
        state_size: config.count("ssm_state_size")?,
        conv_size: config.count("conv_kernel")?,
        conv_bias: config.flag("use_conv_bias")?,
        bias: config.flag("use_bias")?,
        activation: named_activation(config, "mamba_hidden_act")?,
        dt_limit: config.optional("time_step_limit")?.unwrap_or([0.0, f32::INFINITY]),
        epsilon: config.positive("layer_norm_epsilon")?,
    })
}

fn experts(config: &Config, mlp: MlpSpec, weights: &Weights) -> Result<Experts> {
    let shared = MlpSpec { hidden: config.size("moe_shared_expert_intermediate_size")?, ..mlp };
    let mut expert = MlpSpec { hidden: config.size("moe_intermediate_size")?, bias: false, ..mlp };
    let mut latent = None;
    if let Some(width) = config.maybe("moe_latent_size", Config::size)? {
        expert.width = width;
        latent = Some([
            Linear::load(&weights.at("fc1_latent_proj"), mlp.width, width, mlp.bias)?,
            Linear::load(&weights.at("fc2_latent_proj"), width, mlp.width, mlp.bias)?,
        ]);
    }
    let routed =
        Experts::load(Router::grouped_sigmoid(config, &weights.at("gate"))?, &expert, weights)?;
    Ok(routed
        .with_latent(latent)
        .with_shared(Some(Mlp::load(&shared, &weights.at("shared_experts"))?)))
}

fn with_defaults(config: &Config) -> Config {
    let aliases = [
        ("head_dim", "attention_head_dim"),
        ("n_groups", "mamba_n_groups"),
        ("conv_kernel", "mamba_d_conv"),
        ("use_conv_bias", "mamba_conv_bias"),
        ("time_step_limit", "mamba_dt_limit"),
        ("n_routed_experts", "num_local_experts"),
    ];
    let mut config = config.clone();
    for (key, alias) in aliases {
        config = config.with_alias(key, alias);
    }
    config.with_defaults(json!({
        "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2",
        "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128,
        "conv_kernel": 4, "use_conv_bias": true, "mamba_hidden_act": "silu",
        "n_routed_experts": 8, "num_experts_per_tok": 2, "routed_scaling_factor": 1.0,
        "norm_topk_prob": true, "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
    }))
}
