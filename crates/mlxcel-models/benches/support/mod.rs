//! Models with random weights, and measurements that take turns.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use criterion::Criterion;
use mlx_rs::{Array, Dtype, memory, ops, random};
use mlxcel_core::{Config, KernelChoice, LanguageModel, Precision, Weights};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A 4-bit model with Llama's tensors and a tied head, or Mixtral's if `config` has experts.
pub fn random_model(config: Value) -> Result<Box<dyn LanguageModel>> {
    let config = Config::from_value(config).with_fields(
        json!({"tie_word_embeddings": true, "quantization": {"bits": 4, "group_size": 64}}),
    );
    let (width, hidden) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let keys =
        width / config.count("num_attention_heads")? * config.count("num_key_value_heads")?;
    let experts = config.maybe("num_local_experts", Config::count)?;

    let mut tensors =
        HashMap::from([("model.norm.weight".to_owned(), ops::ones::<f32>(&[width])?)]);
    let mut matrices =
        vec![("model.embed_tokens".to_owned(), vec![config.size("vocab_size")?, width])];
    for layer in
        (0..config.count("num_hidden_layers")?).map(|index| format!("model.layers.{index}"))
    {
        for name in ["input", "post_attention"] {
            tensors.insert(format!("{layer}.{name}_layernorm.weight"), ops::ones::<f32>(&[width])?);
        }
        for (name, outputs) in [("q", width), ("k", keys), ("v", keys), ("o", width)] {
            matrices.push((format!("{layer}.self_attn.{name}_proj"), vec![outputs, width]));
        }
        matrices.extend(
            experts.map(|count| (format!("{layer}.block_sparse_moe.gate"), vec![count, width])),
        );
        let module = if experts.is_some() { "block_sparse_moe.switch_mlp" } else { "mlp" };
        for (name, shape) in
            [("gate", [hidden, width]), ("up", [hidden, width]), ("down", [width, hidden])]
        {
            matrices.push((
                format!("{layer}.{module}.{name}_proj"),
                experts.into_iter().chain(shape).collect(),
            ));
        }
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
    let weights =
        Weights::open(folder.path(), &config, Precision::Auto, KernelChoice::from_env()?)?;
    Ok(mlxcel_models::load(&config, &weights)?)
}

/// Benchmarks two ways to do `task`. They alternate throughout, so that a change in the machine's
/// speed hits both. A line of JSON then gives each one's mean time and peak memory.
pub fn compare(
    criterion: &mut Criterion,
    task: &str,
    names: [&str; 2],
    mut run: impl FnMut(usize) -> Result<()>,
) {
    let (mut totals, mut peaks, mut turns) = ([Duration::ZERO; 2], [0; 2], 0);
    let mut measure = |side: usize| -> Result<(Duration, usize)> {
        memory::reset_peak_memory()?;
        let started = Instant::now();
        run(side)?;
        Ok((started.elapsed(), memory::peak_memory()?))
    };
    for (measured, name) in names.into_iter().enumerate() {
        criterion.bench_function(&format!("{task}/{name}"), |bencher| {
            bencher.iter_custom(|count| {
                let before = totals[measured];
                for side in (0..count).flat_map(|_| [0, 1]) {
                    let (time, peak) = measure(side).expect("the benchmark runs");
                    (totals[side], peaks[side]) = (totals[side] + time, peak);
                }
                turns += count;
                totals[measured] - before
            });
        });
    }
    if turns > 0 {
        let seconds = totals.map(|total| total.as_secs_f64() / turns as f64);
        println!(
            "{}",
            json!({"task": task, "names": names, "seconds": seconds, "peak_bytes": peaks})
        );
    }
}
