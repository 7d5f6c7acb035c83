//! Prefill, decode, a batch and sampling, on a 4-bit model with the shape of SmolLM2-135M.

mod support;

use criterion::Criterion;
use mlx_rs::{Array, random};
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{Generation, Limits, Options, Request, Scheduler, SchedulerConfig};
use mlxcel_core::{Cache, KernelChoice, LanguageModel, Layout, Step};
use serde_json::json;
use support::random::random_model;
use support::{Result, compare};

/// A model that costs nothing, so that a step is all sampling.
struct FixedLogits(Layout, Array);

impl LanguageModel for FixedLogits {
    fn layout(&self) -> &Layout {
        &self.0
    }

    fn embed(&self, ids: &Array) -> mlxcel_core::Result<Array> {
        Ok(ids.expand_dims(2)?)
    }

    fn hidden_states(&self, embeddings: &Array, _: &mut Step) -> mlxcel_core::Result<Array> {
        Ok(embeddings.clone())
    }

    fn head(&self, _: &Array) -> mlxcel_core::Result<Array> {
        Ok(self.1.clone())
    }
}

/// Benchmarks 32 tokens after `prompt`, which stays in the cache.
fn generate(
    criterion: &mut Criterion,
    name: &str,
    model: &dyn LanguageModel,
    prompt: &[u32],
    change: impl FnOnce(&mut Options),
) -> Result<()> {
    let (mut cache, mut options) = (Cache::new(), Options::default());
    options.max_tokens = Some(32);
    let kernels = KernelChoice::from_env()?;
    change(&mut options);
    let mut run = || {
        let config = SchedulerConfig { kernels, ..SchedulerConfig::default() };
        Generation::with_config(model, &mut cache, Request::new(prompt, &options), config)?
            .try_for_each(|event| event.map(drop))
    };
    run()?;
    criterion.bench_function(&format!("32 tokens/{name}"), |bencher| {
        bencher.iter(|| run().expect("the model runs"))
    });
    Ok(())
}

/// Benchmarks a step of eight sequences against a step of one.
fn batch(criterion: &mut Criterion, model: &dyn LanguageModel) -> Result<()> {
    let mut schedulers = Vec::new();
    for batch_size in [8, 1] {
        let config = SchedulerConfig {
            limits: Limits { batch_size, ..Limits::default() },
            kernels: KernelChoice::from_env()?,
            context_length: Some(usize::MAX),
            ..SchedulerConfig::default()
        };
        let mut scheduler = Scheduler::new(model, config)?;
        for token in 0..batch_size as u32 {
            scheduler.submit(&Request::new(&[token], &Options::default()), 1)?;
        }
        scheduler.step(&mut |_, _| {});
        schedulers.push(scheduler);
    }
    compare(criterion, "decode step", ["8 sequences", "1 sequence"], |side| {
        schedulers[side].step(&mut |_, _| {});
        Ok(mlxcel_core::backend::device::synchronize()?)
    });
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let model = random_model(json!({
        "model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
    }))?;
    let prompt = Vec::from_iter(0..512);
    compare(&mut criterion, "prefill", ["last row", "full logits"], |side| {
        let (ids, cache) = (token_row(&prompt), &mut Cache::new());
        let logits = if side == 0 {
            model.forward_last_logits(&ids, cache, prompt.len() - 1)
        } else {
            model.forward(&ids, cache)
        };
        Ok(logits?.eval()?)
    });
    generate(&mut criterion, "decode", model.as_ref(), &prompt, |_| {})?;
    batch(&mut criterion, model.as_ref())?;

    let fixed = FixedLogits(
        Layout::new(128_256, 64),
        random::normal::<f32>(&[1, 1, 128_256], None, 3.0, None)?,
    );
    for (name, temperature, top_p, top_k, penalty) in [
        ("greedy", 0.0, 1.0, 0, 1.0),
        ("temperature", 0.8, 1.0, 0, 1.0),
        ("top-p", 0.8, 0.9, 0, 1.0),
        ("top-k", 0.8, 1.0, 40, 1.0),
        ("penalty", 0.0, 1.0, 0, 1.1),
    ] {
        generate(
            &mut criterion,
            &format!("sampling/{name}"),
            &fixed,
            &[0],
            |Options { sampling, .. }| {
                (sampling.temperature, sampling.top_p) = (temperature, top_p);
                (sampling.top_k, sampling.repetition_penalty) = (top_k, penalty);
            },
        )?;
    }
    criterion.final_summary();
    Ok(())
}
