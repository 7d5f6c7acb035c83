//! A decode step with 2 experts active should cost about the same whether there are 8 or 64.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use criterion::Criterion;
use mlx_rs::{Array, Dtype, ops, random};
use mlxcel_core::ops::token_row;
use mlxcel_core::{Cache, Config, KernelChoice, LanguageModel, Precision, SequenceId, Weights};
use serde_json::json;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const WIDTH: i32 = 1024;
const HIDDEN: i32 = 1024;
const LAYERS: i32 = 8;
const VOCABULARY: i32 = 4096;

/// A 4-bit Mixtral with random weights, too large for a processor's cache even with 8 experts.
fn mixtral(experts: i32) -> Result<Box<dyn LanguageModel>> {
    let mut tensors = HashMap::new();
    let mut matrices = vec![("model.embed_tokens".to_owned(), vec![VOCABULARY, WIDTH])];
    let mut norms = vec!["model.norm".to_owned()];
    for layer in (0..LAYERS).map(|index| format!("model.layers.{index}")) {
        norms.extend(["input", "post_attention"].map(|name| format!("{layer}.{name}_layernorm")));
        matrices.extend(
            ["q", "k", "v", "o"]
                .map(|name| (format!("{layer}.self_attn.{name}_proj"), vec![WIDTH, WIDTH])),
        );
        matrices.push((format!("{layer}.block_sparse_moe.gate"), vec![experts, WIDTH]));
        for (name, outputs, inputs) in
            [("gate", HIDDEN, WIDTH), ("up", HIDDEN, WIDTH), ("down", WIDTH, HIDDEN)]
        {
            matrices.push((
                format!("{layer}.block_sparse_moe.switch_mlp.{name}_proj"),
                vec![experts, outputs, inputs],
            ));
        }
    }
    for name in norms {
        tensors.insert(format!("{name}.weight"), ops::ones::<f32>(&[WIDTH])?);
    }
    for (name, shape) in matrices {
        let narrowed =
            |by: i32| [&shape[..shape.len() - 1], &[shape[shape.len() - 1] / by]].concat();
        let constant = |value: f32| {
            ops::broadcast_to(Array::from_f32(value).as_dtype(Dtype::Bfloat16)?, &narrowed(64))
        };
        let words = random::randint::<_, u32>(0, i32::MAX, &narrowed(8)[shape.len() - 2..], None)?;
        tensors.insert(format!("{name}.weight"), ops::broadcast_to(words, &narrowed(8))?);
        tensors.insert(format!("{name}.scales"), constant(0.01)?);
        tensors.insert(format!("{name}.biases"), constant(-0.07)?);
    }
    let folder = tempfile::tempdir()?;
    Array::save_safetensors(tensors, None, folder.path().join("model.safetensors"))?;
    let config = Config::from_value(json!({
        "model_type": "mixtral", "hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": VOCABULARY,
        "num_hidden_layers": LAYERS, "num_attention_heads": 8, "tie_word_embeddings": true,
        "num_local_experts": experts, "num_experts_per_tok": 2, "quantization": {"bits": 4, "group_size": 64},
    }));
    let weights =
        Weights::open(folder.path(), &config, Precision::Auto, KernelChoice::from_env()?)?;
    Ok(mlxcel_models::load(&config, &weights)?)
}

/// Times a step after a short prompt. Each `turn` has another token, and so other experts.
fn decode_step(model: &dyn LanguageModel, cache: &mut Cache, turn: u64) -> Result<Duration> {
    if !cache.rewind(SequenceId::default(), 16) {
        model.forward_last_logits(&token_row(&[1; 16]), cache, 15)?.eval()?;
    }
    let started = Instant::now();
    model
        .forward_last_logits(&token_row(&[(turn % VOCABULARY as u64) as u32]), cache, 0)?
        .eval()?;
    Ok(started.elapsed())
}

fn main() -> Result<()> {
    let mut models = [(mixtral(8)?, Cache::new()), (mixtral(64)?, Cache::new())];
    let (mut criterion, mut totals, mut turn) =
        (Criterion::default().configure_from_args(), [Duration::ZERO; 2], 0);
    for (measured, name) in
        ["decode_step/8_experts", "decode_step/64_experts"].into_iter().enumerate()
    {
        criterion.bench_function(name, |bencher| {
            bencher.iter_custom(|steps| {
                let before = totals[measured];
                // The two alternate throughout, so that a change in the machine's speed hits both.
                for _ in 0..steps {
                    turn += 1;
                    for ((model, cache), total) in models.iter_mut().zip(&mut totals) {
                        *total += decode_step(model.as_ref(), cache, turn).expect("the step runs");
                    }
                }
                totals[measured] - before
            });
        });
    }
    criterion.final_summary();
    if turn > 0 {
        println!("64 experts cost {:.2} times as much as 8", totals[1].div_duration_f64(totals[0]));
    }
    Ok(())
}
