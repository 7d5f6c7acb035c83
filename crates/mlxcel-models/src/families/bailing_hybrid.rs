//! Ling 3: Kimi Delta Attention, gated latent attention in every few layers, and DeepSeek's experts.

use mlxcel_core::layers::{
    Activation, Decoder, Experts, GatedDelta, LatentAttention, Layer, Linear, Mlp, MlpSpec,
    RopeSpec, Router, layers_of_type,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::{Value, json};

use super::deepseek_v3::{ignore_prediction_layers, latent_rope, shared_experts};
use super::llama::llama3::llama_like;

/// Each field, with another name for it. transformers overwrites the `head_dim` of a config that it saves.
const ALIASES: [(&str, &str); 11] = [
    ("linear_conv_kernel_dim", "short_conv_kernel_size"),
    ("linear_head_dim", "head_dim"),
    ("linear_num_heads", "num_attention_heads"),
    ("max_position_embeddings", "model_max_length"),
    ("n_group", "num_expert_group"),
    ("n_routed_experts", "num_experts"),
    ("n_routed_experts", "num_local_experts"),
    ("n_shared_experts", "num_shared_experts"),
    ("norm_topk_prob", "moe_renormalize"),
    ("num_experts_per_tok", "num_experts_per_token"),
    ("num_nextn_predict_layers", "num_mtp_layers"),
];

/// Loads Ling 3. A stored multi-token prediction layer is not loaded.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(config)?;
    let weights = &weights.renamed(&[("model.embed_tokens", "model.word_embeddings")]);
    // The published `partial_rotary_factor` only says again that `qk_rope_head_dim` features turn.
    let mut rope_spec = RopeSpec::read_partial(config)?;
    rope_spec.fraction = 1.0;
    let (rope, gain) = latent_rope(config, weights, &mut rope_spec)?;
    let decay_bound =
        config.flag("kda_safe_gate")?.then(|| config.get("kda_lower_bound")).transpose()?;
    if decay_bound.is_some_and(|bound: f32| bound > 0.0) {
        return Err(
            config.invalid("kda_lower_bound", "is the log of a decay, and cannot be above 0")
        );
    }
    let (width, heads) = (config.size("hidden_size")?, config.count("num_attention_heads")?);
    let (period, dense_layers) =
        (config.count("layer_group_size")?, config.index("first_k_dense_replace")?);
    let kinds = ["full_attention", "linear_attention"];
    let attends = layers_of_type(config, "layer_types", kinds, |index| (index + 1) % period == 0)?;
    let is_dense = layers_of_type(config, "mlp_layer_types", ["dense", "sparse"], |index| {
        index < dense_layers
    })?;

    ignore_prediction_layers(config, weights)?;
    llama_like(config, weights, &rope_spec, |index, layer| {
        let mixer = layer.at("attention");
        // KDA's is published as `o_proj`, and transformers saves both kinds as `dense`.
        let mixer = mixer.renamed(&[("o_proj", mixer.find(&["o_proj", "dense"], "weight"))]);
        let mixer: Box<dyn Layer> = if attends[index] {
            let gate = Linear::load(&mixer.at("g_proj"), width, heads, false)?;
            Box::new(LatentAttention::load(config, &mixer, Some(&rope), gain)?.with_head_gate(gate))
        } else {
            Box::new(GatedDelta::load_kda(config, &mixer, decay_bound)?)
        };
        let feed_forward: Box<dyn Layer> = match is_dense[index] {
            true => Box::new(Mlp::load(&MlpSpec::read(config, "hidden_act")?, &layer.at("mlp"))?),
            false => Box::new(experts(config, index, &layer.at("mlp"))?),
        };
        Ok((mixer, feed_forward))
    })
}

fn experts(config: &Config, index: usize, weights: &Weights) -> Result<Experts> {
    let gate = weights.at("gate").renamed(&[("e_score_correction_bias", "expert_bias")]);
    let router = Router::grouped_sigmoid(config, &gate)?;
    let shared = limited_expert(config, "share_expert_swiglu_limit_list", index)?;
    let shared = shared_experts(config, "n_shared_experts", &shared, weights)?;
    let routed = limited_expert(config, "expert_swiglu_limit_list", index)?;
    Ok(Experts::load(router, &routed, weights)?.with_shared(shared))
}

/// An expert of the layer `index`, whose limit is in the list `config[key]`. A limit of 0 is none.
fn limited_expert(config: &Config, key: &str, index: usize) -> Result<MlpSpec> {
    let spec = MlpSpec::read_sized(config, "hidden_act", "moe_intermediate_size")?;
    match config.optional::<Vec<f32>>(key)?.map_or(Some(0.0), |limits| limits.get(index).copied()) {
        Some(0.0) => Ok(spec),
        Some(limit) if limit > 0.0 && spec.activation == Activation::Silu => {
            Ok(MlpSpec { activation: Activation::CappedSilu(limit), ..spec })
        }
        _ => {
            Err(config
                .invalid(key, "must have a limit of 0 or more for each layer, and needs SiLU"))
        }
    }
}

fn with_defaults(config: &Config) -> Result<Config> {
    // Ling 2.5 has this `model_type` too, and other layers.
    let classes: Vec<String> = config.optional("architectures")?.unwrap_or_default();
    if classes.iter().any(|class| class.starts_with("BailingMoeV2")) {
        return Err(config.unsupported("architectures"));
    }
    for key in [
        "scale_router_input",
        "up_proj_norm",
        "use_bias",
        "use_kda_lora",
        "use_mla_nope",
        "use_nGPT",
        "use_qkv_bias",
        "value_norm",
    ] {
        config.only(key, false)?;
    }
    let implemented: [(&str, Value); 5] = [
        ("gated_attention_proj_granularity_type", "head_wise".into()),
        ("linear_silu", true.into()),
        ("no_kda_lora", true.into()),
        ("rope_interleave", true.into()),
        ("score_function", "sigmoid".into()),
    ];
    implemented.into_iter().try_for_each(|(key, value)| config.only(key, value))?;
    let config = config.with_defaults(json!({"num_attention_heads": 32}));
    let config = ALIASES.iter().fold(config, |config, (key, alias)| config.with_alias(key, alias));
    Ok(config.with_defaults(json!({
        "vocab_size": 157184, "hidden_size": 2560, "intermediate_size": 6144,
        "moe_intermediate_size": 768, "num_hidden_layers": 42, "hidden_act": "silu",
        "max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "rope_theta": 6e6,
        "rope_interleave": true, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "n_routed_experts": 512, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 2, "layer_group_size": 6, "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4, "kda_safe_gate": true, "no_kda_lora": true, "kda_lower_bound": -5.0,
        "num_nextn_predict_layers": 1,
    })))
}
