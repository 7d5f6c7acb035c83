//! What the designs of Gemma 4 and Qwen3.5 cost or save, at their published sizes in 4 bits.

mod support;

use criterion::Criterion;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::{Cache, Config};
use serde_json::{Value, json};
use support::{Result, Shapes, compare, random_model};

const PROMPT_TOKENS: u32 = 512;
const DECODED_TOKENS: u32 = 16;

/// The last 20 layers of Gemma 4 E2B keep no KV cache, so they need only the sampled row.
fn gemma4(criterion: &mut Criterion) -> Result<()> {
    let kind = |layer: i32| if layer % 5 == 4 { "full_attention" } else { "sliding_attention" };
    let model = random_model(json!({
        "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144,
        "vocab_size": 262_144, "num_hidden_layers": 35, "num_kv_shared_layers": 20,
        "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512,
        "hidden_size_per_layer_input": 256, "use_double_wide_mlp": true,
        "final_logit_softcapping": 30.0, "layer_types": Vec::from_iter((0..35).map(kind)),
    }))?;
    let prompt = Vec::from_iter(0..PROMPT_TOKENS);
    compare(criterion, "gemma4 prefill", ["last row", "full logits"], |side| {
        let (ids, cache) = (token_row(&prompt), &mut Cache::new());
        let logits = if side == 0 {
            model.forward_last_logits(&ids, cache, prompt.len() - 1)
        } else {
            model.forward(&ids, cache)
        };
        Ok(logits?.eval()?)
    });
    Ok(())
}

/// The delta rule should add little to the time that Qwen3.5's matrices take.
fn qwen3_5(criterion: &mut Criterion) -> Result<()> {
    let names = ["Qwen3.5 0.8B", "Llama 3.2 1B"];
    let configs = [
        json!({
            "model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584,
            "vocab_size": 248_320, "num_hidden_layers": 24, "num_attention_heads": 8,
            "num_key_value_heads": 2, "head_dim": 256, "full_attention_interval": 4,
            "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_key_head_dim": 128,
            "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        }),
        json!({
            "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192,
            "vocab_size": 128_256, "num_hidden_layers": 16, "num_attention_heads": 32,
            "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        }),
    ];
    let models = [random_model(configs[0].clone())?, random_model(configs[1].clone())?];
    let prompt = Vec::from_iter(0..PROMPT_TOKENS);
    let prefill = |side: usize, cache: &mut Cache| -> Result<()> {
        Ok(models[side]
            .forward_last_logits(&token_row(&prompt), cache, prompt.len() - 1)?
            .eval()?)
    };
    compare(criterion, "qwen3_5 prefill", names, |side| prefill(side, &mut Cache::new()));

    let mut caches = [Cache::new(), Cache::new()];
    caches.iter_mut().enumerate().try_for_each(|(side, cache)| prefill(side, cache))?;
    compare(criterion, "qwen3_5 decode", names, |side| {
        for token in 0..DECODED_TOKENS {
            models[side].forward_last_logits(&token_row(&[token]), &mut caches[side], 0)?.eval()?;
        }
        Ok(())
    });

    let [ours, llama] = [weights_multiplied(&configs[0])?, weights_multiplied(&configs[1])?];
    let by_task = json!({
        "qwen3_5 prefill": [ours[0], llama[0]], "qwen3_5 decode": [ours[1], llama[1]],
    });
    println!("{}", json!({"task": "weights", "multiplied": by_task}));
    Ok(())
}

/// In the prefill, where the head sees one row, and in the decode steps.
fn weights_multiplied(config: &Value) -> Result<[u64; 2]> {
    let matrices = Shapes::of(&Config::from_value(config.clone()))?.matrices;
    let count = |in_layers: bool| -> u64 {
        let chosen = matrices.iter().filter(|(name, _)| name.contains(".layers.") == in_layers);
        chosen.map(|(_, shape)| shape.iter().product::<i32>() as u64).sum()
    };
    let (layers, head) = (count(true), count(false));
    Ok([layers * u64::from(PROMPT_TOKENS) + head, (layers + head) * u64::from(DECODED_TOKENS)])
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    qwen3_5(&mut criterion)?;
    gemma4(&mut criterion)?;
    criterion.final_summary();
    Ok(())
}
