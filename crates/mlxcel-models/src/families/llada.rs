//! LLaDA and iLLaDA: Llama without a causal mask, decoded by masked diffusion.

use mlxcel_core::layers::{
    Attention, AttentionPattern, AttentionSpec, Decoder, Mlp, MlpSpec, RopeSpec,
};
use mlxcel_core::{Config, Diffusion, Result, Weights};
use serde_json::json;

use super::llama::llama3::{llama_like, with_defaults};

/// Loads LLaDA, which has its own tensor names and a canvas that holds every mask from the start.
pub(crate) fn load(config: &Config, weights: &Weights) -> Result<Decoder> {
    refuse_experts(config)?;
    for (key, implemented) in [
        ("block_type", json!("llama")),
        ("layer_norm_type", json!("rms")),
        ("activation_type", json!("silu")),
        ("rope", json!(true)),
        ("alibi", json!(false)),
        ("attention_layer_norm", json!(false)),
        ("input_emb_norm", json!(false)),
        ("scale_logits", json!(false)),
        ("block_group_size", json!(1)),
        ("include_bias", json!(false)),
        ("bias_for_layer_norm", json!(false)),
        ("layer_norm_with_affine", json!(true)),
        ("multi_query_attention", json!(false)),
        ("clip_qkv", json!(null)),
    ] {
        config.only(key, implemented)?;
    }
    let width = config.size("d_model")?;
    let ratio = config.maybe("mlp_ratio", Config::positive)?.unwrap_or(4.0);
    let hidden =
        config.maybe("mlp_hidden_size", Config::size)?.unwrap_or((ratio * width as f32) as i32);
    let rows = match config.maybe("embedding_size", Config::size)? {
        Some(rows) => rows,
        None => config.size("vocab_size")?,
    };
    let config = &config.with_fields(json!({
        "hidden_size": width,
        "num_hidden_layers": config.count("n_layers")?,
        "num_attention_heads": config.count("n_heads")?,
        "num_key_value_heads": config.maybe("n_kv_heads", Config::count)?,
        "intermediate_size": hidden,
        "vocab_size": rows,
        "max_position_embeddings": config.length("max_sequence_length")?,
        "tie_word_embeddings": config.optional("weight_tying")?.unwrap_or(true),
        "hidden_act": "silu",
    }));
    let config = &config.with_defaults(json!({"rms_norm_eps": 1e-5, "mask_token_id": 126336}));
    let weights = &weights.renamed(&[
        ("model.embed_tokens", "model.transformer.wte"),
        ("model.layers", "model.transformer.blocks"),
        ("model.norm", "model.transformer.ln_f"),
        ("lm_head", "model.transformer.ff_out"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ff_norm"),
        ("o_proj", "attn_out"),
        ("gate_proj", "ff_proj"),
        ("down_proj", "ff_out"),
    ]);
    let (rope, mut attention, mlp) = parts(config, weights)?;
    attention.qkv_bias = config.flag("include_qkv_bias")?;
    let decoder = llama_like(config, weights, &rope, |_, layer| {
        Ok((Attention::load(&attention, layer)?, Mlp::load(&mlp, layer)?))
    })?;
    Ok(decoder.with_diffusion(Diffusion { mask_token: mask_token(config)?, fixed_canvas: true }))
}

/// Loads iLLaDA, which has Llama's tensor names and a canvas that grows a block at a time.
pub(crate) fn load_illada(config: &Config, weights: &Weights) -> Result<Decoder> {
    refuse_experts(config)?;
    let config = &with_defaults(config, "llama");
    let (rope, attention, mut mlp) = parts(config, weights)?;
    let attention = attention.with_bias(config.flag("attention_bias")?);
    mlp.bias = config.flag("mlp_bias")?;
    let decoder = llama_like(config, weights, &rope, |_, layer| {
        Ok((
            Attention::load(&attention, &layer.at("self_attn"))?,
            Mlp::load(&mlp, &layer.at("mlp"))?,
        ))
    })?;
    Ok(decoder.with_diffusion(Diffusion { mask_token: mask_token(config)?, fixed_canvas: false }))
}

fn parts(config: &Config, weights: &Weights) -> Result<(RopeSpec, AttentionSpec, MlpSpec)> {
    let rope = RopeSpec::read(config)?;
    let attention = AttentionSpec {
        pattern: AttentionPattern::Bidirectional,
        ..AttentionSpec::read(config)?.with_rope(&rope, weights)?
    };
    Ok((rope, attention, MlpSpec::read(config, "hidden_act")?))
}

fn mask_token(config: &Config) -> Result<Option<u32>> {
    match config.optional::<u32>("mask_token_id")? {
        Some(id) if id >= config.size("vocab_size")? as u32 => {
            Err(config
                .invalid("mask_token_id", format!("is {id}, which is outside the vocabulary")))
        }
        id => Ok(id),
    }
}

/// LLaDA's mixtures of experts share its `model_type`, and are not implemented.
fn refuse_experts(config: &Config) -> Result<()> {
    let names: Vec<String> = config.optional("architectures")?.unwrap_or_default();
    if names.iter().any(|name| name.to_lowercase().contains("moe")) {
        return Err(config.unsupported("architectures"));
    }
    config.only("num_experts", 0)?;
    config.only("num_local_experts", 0)
}
