//! Models with random weights, and measurements that take turns.

mod shapes;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use criterion::Criterion;
use mlx_rs::{Array, Dtype, memory, ops};
use mlxcel_core::{Config, KernelChoice, LanguageModel, Precision, Weights};
use serde_json::{Value, json};
pub use shapes::Shapes;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A 4-bit model with a tied head.
pub fn random_model(config: Value) -> Result<Box<dyn LanguageModel>> {
    let config = Config::from_value(config).with_fields(
        json!({"tie_word_embeddings": true, "quantization": {"bits": 4, "group_size": 64}}),
    );
    let Shapes { floats, matrices } = Shapes::of(&config)?;
    let mut tensors = HashMap::new();
    let mut rng = fastrand::Rng::with_seed(0);
    for (name, shape) in floats {
        tensors.insert(name, ops::ones_dtype(&shape, Dtype::Bfloat16)?);
    }
    for (name, shape) in matrices {
        let narrowed =
            |by: i32| [&shape[..shape.len() - 1], &[shape[shape.len() - 1] / by]].concat();
        let constant = |value: f32| {
            ops::broadcast_to(Array::from_f32(value).as_dtype(Dtype::Bfloat16)?, &narrowed(64))
        };
        let one = &narrowed(8)[shape.len() - 2..];
        let words = Array::from_iter((0..one[0] * one[1]).map(|_| rng.u32(..)), one);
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
    run: impl FnMut(usize) -> Result<()>,
) {
    compare_after(criterion, task, names, |_| Ok(()), run);
}

/// Like [`compare`], with work to `prepare` each run that is not timed.
pub fn compare_after(
    criterion: &mut Criterion,
    task: &str,
    names: [&str; 2],
    mut prepare: impl FnMut(usize) -> Result<()>,
    mut run: impl FnMut(usize) -> Result<()>,
) {
    let (mut totals, mut peaks, mut turns) = ([Duration::ZERO; 2], [0; 2], 0);
    let mut measure = |side: usize| -> Result<(Duration, usize)> {
        prepare(side)?;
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
