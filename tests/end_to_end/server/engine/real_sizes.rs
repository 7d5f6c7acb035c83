//! Checkpoints whose state is as large as a real model's, with few weights.

use std::collections::HashMap;

use mlxcel::family::mlx_rs::Array;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// In these lists of tensors, `D` stands for the model's width.
const EMBEDDING: &str = "model.embed_tokens.weight 320xD, model.norm.weight D";
const NORMS: &str = "input_layernorm.weight D, post_attention_layernorm.weight D";

fn mlp(module: &str) -> String {
    within(module, "gate_proj.weight 16xD, up_proj.weight 16xD, down_proj.weight Dx16")
}

fn attention(module: &str, width: usize) -> String {
    let inputs = ["q", "k", "v"].map(|name| format!("{name}_proj.weight {width}xD")).join(", ");
    within(module, &format!("{inputs}, o_proj.weight Dx{width}"))
}

fn within(module: &str, tensors: &str) -> String {
    Vec::from_iter(tensors.split(", ").map(|tensor| format!("{module}.{tensor}"))).join(", ")
}

fn heads(count: usize, width: usize) -> Value {
    json!({"num_attention_heads": count, "num_key_value_heads": count, "head_dim": width})
}

/// A copy of `fixture` with this config, the `outer` tensors, and those that `layer` lists for each.
fn build(fixture: &str, config: Value, outer: &str, layer: impl Fn(u64) -> String) -> TempDir {
    let folder = copy_of(fixture);
    let small = json!({
        "hidden_size": 16, "intermediate_size": 16, "tie_word_embeddings": true, "dtype": "float32",
        "max_position_embeddings": 8192,
    });
    let path = folder.path().join("config.json");
    let config = with(with(read_json(&path), small), config);
    std::fs::write(path, config.to_string()).unwrap();

    let root = outer.split('.').next().unwrap();
    let layers = 0..config["num_hidden_layers"].as_u64().unwrap();
    let layers = layers.map(|index| within(&format!("{root}.layers.{index}"), &layer(index)));
    let listing = layers.fold(outer.to_owned(), |all, layer| all + ", " + &layer);
    let noise = Vec::from_iter((0..1 << 20).map(|at: u64| (at * at % 1009) as f32 / 5000.0 - 0.1));
    let tensor = |listed: &str| {
        let (name, shape) = listed.split_once(' ').unwrap();
        let shape = shape.replace('D', &config["hidden_size"].to_string());
        let shape = Vec::from_iter(shape.split('x').map(|dim| dim.parse::<i32>().unwrap()));
        let values = &noise[name.len()..][..shape.iter().product::<i32>() as usize];
        (name.to_owned(), Array::from_slice(values, &shape))
    };
    let tensors: HashMap<_, _> = listing.split(", ").map(tensor).collect();
    Array::save_safetensors(tensors, None, folder.path().join("model.safetensors")).unwrap();
    folder
}

/// 262 KB a token, as Llama 3's 8B has in `f32`.
fn grouped(fixture: &str, mlp_name: &str, config: Value) -> TempDir {
    let config = with(with(heads(8, 128), json!({"num_hidden_layers": 32})), config);
    let layer = format!("{NORMS}, {}, {}", mlp(mlp_name), attention("self_attn", 1024));
    build(fixture, config, EMBEDDING, |_| layer.clone())
}

pub fn keys_and_values() -> TempDir {
    grouped("llama", "mlp", json!({}))
}

pub fn windows() -> TempDir {
    grouped("mistral", "mlp", json!({"sliding_window": 16}))
}

pub fn chunks() -> TempDir {
    let config = json!({
        "attention_chunk_size": 16, "intermediate_size_mlp": 16, "interleave_moe_layer_step": 64,
        "no_rope_layers": ([1, 1, 1, 0].repeat(8)),
    });
    grouped("llama4_text", "feed_forward", config)
}

/// 141 KB a token, as DeepSeek V3.
pub fn latents() -> TempDir {
    let config = json!({
        "num_hidden_layers": 61, "first_k_dense_replace": 61, "num_attention_heads": 1,
        "num_key_value_heads": 1, "q_lora_rank": 16, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 8, "v_head_dim": 8,
    });
    let mixer = "kv_a_layernorm.weight 512, kv_a_proj_with_mqa.weight 576xD, kv_b_proj.weight 16x512, \
        o_proj.weight Dx8, q_a_layernorm.weight 16, q_a_proj.weight 16xD, q_b_proj.weight 72x16";
    let layer = format!("{NORMS}, {}, {}", mlp("mlp"), within("self_attn", mixer));
    build("deepseek_v3", config, EMBEDDING, |_| layer.clone())
}

/// 35 MB a sequence, in layers as large as Qwen3.5's.
pub fn gated_delta() -> TempDir {
    let config = json!({
        "num_hidden_layers": 17, "full_attention_interval": 17, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    });
    let linear = "A_log 32, dt_bias 32, conv1d.weight 8192x1x4, in_proj_a.weight 32xD, \
        in_proj_b.weight 32xD, in_proj_qkv.weight 8192xD, in_proj_z.weight 4096xD, \
        norm.weight 128, out_proj.weight Dx4096";
    let full = "q_norm.weight 32, k_norm.weight 32, q_proj.weight 128xD, k_proj.weight 32xD, \
        v_proj.weight 32xD, o_proj.weight Dx64";
    build("qwen3_5_text", config, EMBEDDING, |index| {
        let mixer =
            if index < 16 { within("linear_attn", linear) } else { within("self_attn", full) };
        format!("{NORMS}, {}, {mixer}", mlp("mlp"))
    })
}

/// 9 MB a sequence, in layers as large as Jamba's.
pub fn mamba() -> TempDir {
    let config = json!({
        "num_hidden_layers": 15, "attn_layer_period": 15, "attn_layer_offset": 14, "num_experts": 1,
        "num_experts_per_tok": 1, "mamba_expand": 512, "mamba_d_state": 16,
        "num_attention_heads": 1, "num_key_value_heads": 1,
    });
    let scan = "A_log 8192x16, D 8192, b_layernorm.weight 16, c_layernorm.weight 16, \
        dt_layernorm.weight 8, conv1d.bias 8192, conv1d.weight 8192x1x4, dt_proj.bias 8192, \
        dt_proj.weight 8192x8, in_proj.weight 16384xD, out_proj.weight Dx8192, x_proj.weight 40x8192";
    let outer = "model.embed_tokens.weight 320xD, model.final_layernorm.weight D";
    build("jamba", config, outer, |index| {
        let mixer = if index < 14 { within("mamba", scan) } else { attention("self_attn", 16) };
        format!(
            "input_layernorm.weight D, pre_ff_layernorm.weight D, {}, {mixer}",
            mlp("feed_forward")
        )
    })
}

/// 35 MB a sequence, in layers as large as Nemotron Nano's.
pub fn mamba2() -> TempDir {
    let config = json!({
        "num_hidden_layers": 17, "hybrid_override_pattern": "M".repeat(16) + "*",
        "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8,
    });
    let scan = "A_log 64, D 64, dt_bias 64, conv1d.bias 6144, conv1d.weight 6144x1x4, \
        in_proj.weight 10304xD, norm.weight 4096, out_proj.weight Dx4096";
    let outer = "backbone.embeddings.weight 320xD, backbone.norm_f.weight D";
    build("nemotron_h", with(heads(1, 16), config), outer, |index| {
        let mixer = if index < 16 { within("mixer", scan) } else { attention("mixer", 16) };
        format!("norm.weight D, {mixer}")
    })
}

/// 16 MB a sequence. LFM2's own, of less than 1 MB, could not show a second copy.
pub fn short_convolutions() -> TempDir {
    let config = json!({
        "num_hidden_layers": 16, "layer_types": vec!["conv"; 16], "hidden_size": 64,
        "conv_L_cache": 4096, "block_ff_dim": 16, "block_auto_adjust_ff_dim": false,
    });
    let layer = "conv.conv.weight Dx1x4096, conv.in_proj.weight 192xD, conv.out_proj.weight DxD, \
        feed_forward.w1.weight 16xD, feed_forward.w2.weight Dx16, feed_forward.w3.weight 16xD, \
        ffn_norm.weight D, operator_norm.weight D";
    let outer = "model.embed_tokens.weight 320xD, model.embedding_norm.weight D";
    build("lfm2", config, outer, |_| layer.into())
}
