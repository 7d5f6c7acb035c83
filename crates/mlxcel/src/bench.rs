//! Prefill and decode speed, measured on random tokens.

use std::time::Instant;

use mlx_rs::{memory, ops, transforms};
use mlxcel_core::generate::{Event, Generation, logits_at_position};
use mlxcel_core::{Cache, Error, ErrorKind, Result, SequenceId, device};
use serde::Serialize;

use crate::engine::{Worker, rate};
use crate::{Machine, machine};

/// What to measure.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchOptions {
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// How many tokens to generate after it.
    pub generation_tokens: usize,
    /// How often to measure, after one run to warm up.
    pub trials: usize,
    /// The most prompt tokens in one forward pass, if not the device's default.
    pub prefill_step_size: Option<usize>,
    /// Also measures a prefill that computes every row's logits. Both then take one pass.
    pub compare_full_logits: bool,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self {
            prompt_tokens: 512,
            generation_tokens: 128,
            trials: 5,
            prefill_step_size: None,
            compare_full_logits: false,
        }
    }
}

/// One trial, or the medians of all.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchRun {
    /// Prompt tokens a second, up to the first generated token.
    pub prefill_tps: f64,
    /// Generated tokens after the first, a second.
    pub decode_tps: f64,
    /// The most memory that MLX held, weights included.
    pub peak_memory_bytes: u64,
    /// The baseline, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub full_logits: Option<FullLogitsRun>,
}

/// A prefill that sends every row through the head.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct FullLogitsRun {
    /// Prompt tokens a second, up to the first generated token.
    pub prefill_tps: f64,
    /// The most memory that MLX held, weights included.
    pub peak_memory_bytes: u64,
}

/// The results of a benchmark.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchReport {
    /// The median of each figure.
    #[serde(flatten)]
    pub median: BenchRun,
    /// The most memory that the process has had resident.
    pub peak_rss_bytes: u64,
    /// The type of activations.
    pub dtype: String,
    /// Each trial.
    pub runs: Vec<BenchRun>,
    /// Where it ran.
    pub machine: Machine,
}

pub(crate) fn run(worker: &mut Worker, options: &BenchOptions) -> Result<BenchReport> {
    check(worker, options)?;
    // A conversation's cache would count towards the peak.
    worker.cache = Cache::new();
    let (mut rng, vocab_size) =
        (fastrand::Rng::with_seed(0), worker.model.layout().vocab_size() as u32);
    let prompt: Vec<u32> = (0..options.prompt_tokens).map(|_| rng.u32(..vocab_size)).collect();
    // Alternating the order, ABBA, cancels a steady drift in the machine's speed.
    let trial = |baseline_first: bool| -> Result<BenchRun> {
        let baseline = |now: bool| {
            (now && options.compare_full_logits)
                .then(|| with_full_logits(worker, &prompt))
                .transpose()
        };
        let (before, run, after) = (
            baseline(baseline_first)?,
            with_last_row(worker, &prompt, options)?,
            baseline(!baseline_first)?,
        );
        Ok(BenchRun { full_logits: before.or(after), ..run })
    };
    trial(true)?;
    let runs =
        (0..options.trials).map(|number| trial(number % 2 == 1)).collect::<Result<Vec<_>>>()?;

    let baselines: Vec<FullLogitsRun> = runs.iter().filter_map(|run| run.full_logits).collect();
    let median = BenchRun {
        prefill_tps: median(&runs, |run| run.prefill_tps),
        decode_tps: median(&runs, |run| run.decode_tps),
        peak_memory_bytes: median(&runs, |run| run.peak_memory_bytes as f64) as u64,
        full_logits: options.compare_full_logits.then(|| FullLogitsRun {
            prefill_tps: median(&baselines, |run| run.prefill_tps),
            peak_memory_bytes: median(&baselines, |run| run.peak_memory_bytes as f64) as u64,
        }),
    };
    Ok(BenchReport {
        median,
        peak_rss_bytes: device::peak_resident_bytes(),
        dtype: machine::dtype_name(worker.dtype).into(),
        runs,
        machine: Machine::describe(worker.settings.kernels),
    })
}

fn check(worker: &Worker, options: &BenchOptions) -> Result<()> {
    let BenchOptions { prompt_tokens, generation_tokens, trials, .. } = *options;
    if [prompt_tokens, generation_tokens, trials].contains(&0) {
        return Err(Error::input(
            "a benchmark needs at least one prompt token, one generated token and one trial",
        ));
    }
    if options.compare_full_logits && options.prefill_step_size.is_some() {
        return Err(Error::input(
            "the comparison with full logits prefills in one pass, so it takes no prefill step size",
        ));
    }
    let context = worker.settings.context_length.unwrap_or(worker.model.layout().context_length());
    if prompt_tokens.saturating_add(generation_tokens) > context {
        let message = format!(
            "{prompt_tokens} prompt tokens and {generation_tokens} generated ones exceed the context of {context}"
        );
        return Err(Error::new(ErrorKind::ContextExceeded, message));
    }
    Ok(())
}

fn with_last_row(worker: &Worker, prompt: &[u32], bench: &BenchOptions) -> Result<BenchRun> {
    let mut options = worker.options(if bench.compare_full_logits {
        Some(prompt.len())
    } else {
        bench.prefill_step_size
    });
    options.max_tokens = Some(bench.generation_tokens);
    let mut cache = Cache::new();
    let started = start_clock()?;
    let mut prefill_time = started.elapsed();
    for event in Generation::new(worker.model.as_ref(), &mut cache, prompt, &options)? {
        if let Event::Prefilled(_) = event? {
            prefill_time = started.elapsed();
        }
    }
    Ok(BenchRun {
        prefill_tps: rate(prompt.len(), prefill_time),
        decode_tps: rate(bench.generation_tokens - 1, started.elapsed() - prefill_time),
        peak_memory_bytes: memory::peak_memory()? as u64,
        full_logits: None,
    })
}

fn with_full_logits(worker: &Worker, prompt: &[u32]) -> Result<FullLogitsRun> {
    let mut cache = Cache::new();
    let started = start_clock()?;
    let logits = worker.model.forward(&mlxcel_core::ops::token_row(prompt), &mut cache)?;
    let token =
        ops::indexing::argmax_axis(logits_at_position(&logits, prompt.len() - 1)?, -1, false)?;
    transforms::eval([&logits, &token].into_iter().chain(cache.arrays(SequenceId::default())))?;
    Ok(FullLogitsRun {
        prefill_tps: rate(prompt.len(), started.elapsed()),
        peak_memory_bytes: memory::peak_memory()? as u64,
    })
}

fn start_clock() -> Result<Instant> {
    device::synchronize()?;
    memory::reset_peak_memory()?;
    Ok(Instant::now())
}

fn median<T>(runs: &[T], figure: impl Fn(&T) -> f64) -> f64 {
    let mut figures: Vec<f64> = runs.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}
