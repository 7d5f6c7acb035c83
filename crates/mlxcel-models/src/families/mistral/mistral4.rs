//! Mistral Small 4: DeepSeek V3's layers, with Ministral 3's attention temperature and a softmax router.

use mlxcel_core::layers::{
    Balancing, Decoder, Mlp, MlpSpec, RopeSpec, Router, Scores, Temperature,
};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use crate::families::deepseek_v3::{latent_decoder, mixture};

/// Loads the text model of Mistral Small 4.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    let config =
        &config.clone().with_alias("n_routed_experts", "num_local_experts").with_defaults(json!({
            "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 12288,
            "num_hidden_layers": 36, "num_attention_heads": 32, "hidden_act": "silu",
            "max_position_embeddings": 1048576, "rms_norm_eps": 1e-6, "rope_interleave": true,
            "q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64,
            "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 0,
            "moe_intermediate_size": 2048, "n_shared_experts": 1, "n_routed_experts": 128,
            "num_experts_per_tok": 4, "topk_group": 1, "norm_topk_prob": true,
            "routed_scaling_factor": 1.0,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 128.0, "mscale": 1.0, "mscale_all_dim": 1.0,
                "original_max_position_embeddings": 8192, "llama_4_scaling_beta": 0.1,
            },
        }));
    // A `partial_rotary_factor` only says again that `qk_rope_head_dim` features turn.
    let mut rope = RopeSpec::read_partial(config)?;
    rope.fraction = 1.0;
    let temperature = Temperature::of(&rope)?;
    let dense_layers = config.index("first_k_dense_replace")? as usize;
    latent_decoder(config, weights, rope, temperature, |index, weights| {
        Ok(if index < dense_layers {
            Box::new(Mlp::load(&MlpSpec::read(config, "hidden_act")?, weights)?)
        } else {
            Box::new(mixture(config, weights, router(config, &weights.at("gate"))?)?)
        })
    })
}

fn router(config: &Config, weights: &Weights) -> Result<Router> {
    let balancing = Balancing { scores: Scores::Softmax, ..Balancing::read(config)? };
    // Without groups or a factor, the plain router gives the same weights in fewer dispatches.
    if balancing.active_groups == balancing.groups && balancing.factor == 1.0 {
        return Router::softmax(config, weights, "n_routed_experts", balancing.epsilon.is_some());
    }
    Router::balanced(config, weights, config.count("n_routed_experts")?, balancing)
}
