//! The weights that each kind of layer multiplies in a second, beside Llama 3.2 1B.
//!
//! Whatever a layer does between its matrices should add little to their time. A shape has a published
//! model's widths, with fewer layers and experts where that is large. An argument picks shapes by name.

#[path = "support/random.rs"]
mod random;

use std::time::Instant;

use mlxcel_core::backend::heap;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::{Cache, Config, LanguageModel};
use random::{random_model, tensors_of};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PROMPT_TOKENS: u32 = 512;
/// The engine's chunk and its spare buffers on a CPU.
const CHUNK: usize = 256;
const SPARE_BYTES: usize = 96 << 20;
const DECODED_TOKENS: u32 = 32;
const ROUNDS: usize = 3;
/// Every indexer's budget, so that the prompt goes past it.
const BUDGET: u32 = 256;

fn llama() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192,
        "vocab_size": 128_256, "num_hidden_layers": 16, "num_attention_heads": 32,
        "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    })
}

/// What a config leaves out is its family's default, which is the published model's.
fn shapes() -> Result<Vec<(&'static str, Value)>> {
    let qwen3_5 = json!({
        "model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584,
        "vocab_size": 248_320, "num_hidden_layers": 24, "num_attention_heads": 8,
        "num_key_value_heads": 2, "head_dim": 256, "full_attention_interval": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    });
    let larger = Config::from_value(qwen3_5.clone()).with_fields(json!({
        "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 4,
        "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48,
    }));
    let ling = json!({
        "model_type": "bailing_hybrid", "hidden_size": 1536, "intermediate_size": 4608,
        "moe_intermediate_size": 512, "num_hidden_layers": 12, "layer_group_size": 4,
        "first_k_dense_replace": 1, "num_attention_heads": 16, "q_lora_rank": 256,
        "n_routed_experts": 64,
    });
    let qwen4 = json!({
        "model_type": "qwen4_exp_text", "hidden_size": 2560, "num_hidden_layers": 8,
        "num_attention_heads": 24, "linear_num_value_heads": 48, "num_experts": 64,
        "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640,
        "indexer_head_dim": 128, "indexer_budget": BUDGET, "partial_rotary_factor": 0.25,
        "ple_layer_ids": [2], "ngram_vocab_size_base": 20_000, "eos_token_id": 248_044,
    });
    let glm5 = json!({
        "model_type": "glm_moe_dsa", "num_hidden_layers": 3, "first_k_dense_replace": 0,
        "n_routed_experts": 16, "index_topk": BUDGET,
    });
    let glm5_next = json!({
        "model_type": "glm5_next_text", "num_hidden_layers": 5, "n_routed_experts": 16,
        "mlp_layer_types": (["sparse"; 5]), "index_kpool": 4, "index_topk": BUDGET,
    });
    let deepseek_v4 = json!({
        "model_type": "deepseek_v4", "num_hidden_layers": 5, "compress_ratios": [4, 128, 4, 128, 0],
        "num_hash_layers": 1, "n_routed_experts": 16, "index_topk": BUDGET / 4,
    });
    let inkling = json!({
        "model_type": "inkling2_loop_text", "num_hidden_layers": 8, "n_layers_per_attn_res_block": 2,
        "loop_layer_index_start": 2, "loop_layer_index_end": 6, "n_routed_experts": 32,
    });
    Ok(vec![
        ("Qwen3.5 0.8B", qwen3_5),
        ("Ternary Bonsai 2", rotated(larger)?),
        ("Ling 3 tiny", ling),
        ("Qwen3.8-Flash-Next", qwen4),
        ("GLM-5", glm5),
        ("GLM-5.3-Flash", glm5_next),
        ("DeepSeek V4 Flash", deepseek_v4),
        ("Inkling 2 Mini", inkling),
    ])
}

/// `text` in 2 bits, with every matrix rotated.
fn rotated(text: Config) -> Result<Value> {
    let text = text.with_fields(json!({"tie_word_embeddings": true}));
    let modules =
        matrices(&text)?.into_iter().map(|(path, _)| json!({"path": path, "block": 1024}));
    Ok(json!({
        "model_type": "prism_hadamard_qwen35", "text_config": text.fields(),
        "quantization": {"bits": 2, "group_size": 128}, "modules": Vec::from_iter(modules),
    }))
}

/// The name and shape of each linear layer, stack of experts and table.
fn matrices(config: &Config) -> Result<Vec<(String, Vec<i32>)>> {
    let matrix = |(name, tensor): (String, mlx_rs::Array)| {
        let module = name.strip_suffix(".weight").filter(|name| !name.contains("conv"))?;
        (tensor.ndim() > 1).then(|| (module.to_owned(), tensor.shape().to_vec()))
    };
    Ok(tensors_of(config)?.into_iter().filter_map(matrix).collect())
}

/// In the prefill, where the last layer and the head see about one row, and in the decode steps.
fn weights_multiplied(config: &Value) -> Result<[f64; 2]> {
    let config = Config::from_value(config.get("text_config").unwrap_or(config).clone());
    let last = config.count("num_hidden_layers")? - 1;
    let looped: Option<(i32, i32)> =
        config.optional("loop_layer_index_start")?.zip(config.optional("loop_layer_index_end")?);
    let active = match config.model_type()?.as_str() {
        "qwen4_exp_text" => 10.0,
        "deepseek_v4" => 6.0,
        _ => 8.0,
    };
    let (mut for_each_row, mut for_one_row) = (0.0, 0.0);
    for (name, shape) in matrices(&config.with_fields(json!({"tie_word_embeddings": true})))? {
        let layer: Option<i32> =
            name.split_once("layers.").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
        let is_looped =
            looped.zip(layer).is_some_and(|((start, end), layer)| (start..end).contains(&layer));
        let weights = match shape[..] {
            _ if name.contains("ngram_embedding") || name.ends_with("lm_head") => 0.0,
            [_, outputs, inputs] => active * f64::from(outputs) * f64::from(inputs),
            _ => shape.iter().map(|&size| f64::from(size)).product(),
        } * if is_looped { 3.0 } else { 1.0 };
        match layer {
            Some(layer) if layer < last => for_each_row += weights,
            _ => for_one_row += weights,
        }
    }
    Ok([
        for_each_row * f64::from(PROMPT_TOKENS) + for_one_row,
        (for_each_row + for_one_row) * f64::from(DECODED_TOKENS),
    ])
}

/// The seconds of a prefill, and of the decode steps after it.
fn time(model: &dyn LanguageModel) -> Result<[f64; 2]> {
    let (prompt, cache) = (Vec::from_iter(0..PROMPT_TOKENS), &mut Cache::new());
    let started = Instant::now();
    for chunk in prompt.chunks(CHUNK) {
        model.forward_last_logits(&token_row(chunk), cache, chunk.len() - 1)?.eval()?;
    }
    let prefilled = Instant::now();
    for token in 0..DECODED_TOKENS {
        model.forward_last_logits(&token_row(&[token]), cache, 0)?.eval()?;
    }
    Ok([prefilled - started, prefilled.elapsed()].map(|time| time.as_secs_f64()))
}

fn main() -> Result<()> {
    heap::keep_buffers_on_the_heap();
    mlx_rs::memory::set_cache_limit(SPARE_BYTES)?;
    let wanted =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let (baseline, baseline_weights) = (random_model(llama())?, weights_multiplied(&llama())?);
    for (name, config) in shapes()?.into_iter().filter(|(name, _)| name.contains(&wanted)) {
        let sides = [
            (&*random_model(config.clone())?, weights_multiplied(&config)?),
            (&*baseline, baseline_weights),
        ];
        // By phase, side and round.
        let mut rates: [[Vec<f64>; 2]; 2] = Default::default();
        for _ in 0..ROUNDS {
            for (side, (model, weights)) in sides.iter().enumerate() {
                for (phase, seconds) in time(*model)?.into_iter().enumerate() {
                    rates[phase][side].push(weights[phase] / seconds / 1e9);
                }
            }
        }
        println!("{}", json!({"task": name, "prefill": rates[0], "decode": rates[1]}));
    }
    Ok(())
}
