//! Checks the options, loads the model and runs the trials.

use std::path::Path;

use mlxcel_base::describe_bytes;
use mlxcel_core::backend::device;
use mlxcel_core::generate::DraftSource;
use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_hub::Part;

use super::decode_step::decode_step;
use super::report::{BenchReport, BenchRun, FullLogitsRun, Machine, median};
use super::timing::{alone, together, with_full_logits};
use super::workload::Workload;
use crate::load::{
    self, LanguageSpec, LoadOptions, MeasuredModel, ModelSpec, Network, Sources, dtype_name,
};
use crate::memory::Ledger;
use crate::{Loader, threads};
use mlxcel_core::Streaming;

/// What to measure.
#[derive(Clone, Debug)]
pub struct BenchOptions {
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// How many tokens to generate after it.
    pub generation_tokens: usize,
    /// Sequences that decode together, each with a prompt of its own. Rates are their total.
    pub batch_size: usize,
    /// How often to measure, after one run to warm up.
    pub trials: usize,
    /// The most prompt tokens in one forward pass, if not the device's default.
    pub prefill_step_size: Option<usize>,
    /// Also measures a prefill that computes every row's logits. Both then take one pass.
    pub compare_full_logits: bool,
    /// Decodes speculatively, as requests do by default. Otherwise decoding is plain.
    pub speculation: bool,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self {
            prompt_tokens: 512,
            generation_tokens: 128,
            batch_size: 1,
            trials: 5,
            prefill_step_size: None,
            compare_full_logits: false,
            speculation: false,
        }
    }
}

/// Measures prefill and decode speed on random tokens. Needs no tokenizer.
pub fn bench(loader: &Loader, options: &BenchOptions) -> Result<BenchReport> {
    let load_options = &loader.options;
    if options.speculation && load_options.no_speculation {
        return Err(Error::input("the benchmark is to speculate, but speculation is switched off"));
    }
    let ledger = Ledger::of_process();
    let mut spec = Sources::new(load_options).check_and_fetch(&[Part::Weights], |sources| {
        let spec = LanguageSpec::measure(sources, load_options)?;
        let claim = load::claim(&spec, load_options, ledger.memory)?;
        check(options, &spec.target, ledger.budget_alone(claim))?;
        load_options.apply_threads()?;
        Ok(spec)
    })?;
    spec.remeasure(
        &LoadOptions { no_speculation: !options.speculation, ..load_options.clone() },
        ledger.memory,
    );
    let streaming = load::claim(&spec, load_options, ledger.memory)?.streaming;
    let (adapter, options) = (load_options.adapter.clone(), options.clone());
    threads::run(move || run(&spec.target, streaming, adapter.as_deref(), &options))
}

fn run(
    MeasuredModel { checkpoint, settings, .. }: &MeasuredModel,
    streaming: Streaming,
    adapter: Option<&Path>,
    options: &BenchOptions,
) -> Result<BenchReport> {
    let network = Network::load(checkpoint, settings, streaming)?;
    let install = |folder| network.adapters.install(network.adapters.origins().fit(folder)?);
    let adapter = adapter.map(install).transpose()?;
    let model = network.model.as_ref();
    let mut rng = fastrand::Rng::with_seed(0);
    let vocab_size = model.layout().vocab_size() as u32;
    let mut prompt = || (0..options.prompt_tokens).map(|_| rng.u32(..vocab_size)).collect();
    let prompts: Vec<Vec<u32>> = (0..options.batch_size).map(|_| prompt()).collect();
    let workload = Workload {
        model,
        adapter,
        drafts: if options.speculation { DraftSource::Auto } else { DraftSource::Off },
        kernels: settings.kernels,
        context_length: settings.context_length,
        prefill_step_size: options
            .compare_full_logits
            .then_some(options.prompt_tokens)
            .or(options.prefill_step_size),
    };
    let measure = if options.batch_size == 1 { alone } else { together };

    // Alternating the order, ABBA, cancels a steady drift in the machine's speed.
    let trial = |baseline_first: bool| -> Result<BenchRun> {
        let baseline = |now: bool| {
            (now && options.compare_full_logits)
                .then(|| with_full_logits(&workload, &prompts[0]))
                .transpose()
        };
        let before = baseline(baseline_first)?;
        let run = measure(&workload, &prompts, options.generation_tokens)?;
        let after = baseline(!baseline_first)?;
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
        accepted_tokens: median(&runs, |run| run.accepted_tokens as f64) as usize,
        full_logits: options.compare_full_logits.then(|| FullLogitsRun {
            prefill_tps: median(&baselines, |run| run.prefill_tps),
            peak_memory_bytes: median(&baselines, |run| run.peak_memory_bytes as f64) as u64,
        }),
    };
    Ok(BenchReport {
        median,
        peak_rss_bytes: device::peak_resident_bytes(),
        decode_step: model
            .layout()
            .diffusion()
            .is_none()
            .then(|| {
                decode_step(&Workload { drafts: DraftSource::Off, ..workload }, options.batch_size)
            })
            .transpose()?,
        dtype: dtype_name(network.dtype).into(),
        runs,
        machine: Machine::describe(settings.kernels),
    })
}

/// Refuses a benchmark that could not run in `cache_budget` bytes.
fn check(options: &BenchOptions, model: &MeasuredModel, cache_budget: u64) -> Result<()> {
    let layout = &model.layout;
    let BenchOptions { prompt_tokens, generation_tokens, trials, batch_size, .. } = *options;
    if [prompt_tokens, generation_tokens, trials, batch_size].contains(&0) {
        return Err(Error::input(
            "a benchmark needs at least one prompt token, one generated token, one sequence and one trial",
        ));
    }
    if options.compare_full_logits && options.prefill_step_size.is_some() {
        return Err(Error::input(
            "the comparison with full logits prefills in one pass, so it takes no prefill step size",
        ));
    }
    if (batch_size > 1 || layout.diffusion().is_some()) && options.compare_full_logits {
        return Err(Error::input(
            "the comparison with full logits takes one sequence, of a model that is not a diffusion model",
        ));
    }
    if options.speculation && layout.diffusion().is_some() {
        return Err(Error::input("a diffusion model cannot honour speculative decoding"));
    }
    if batch_size > 1 && layout.diffusion().is_some() {
        return Err(Error::input("a diffusion model runs one sequence at a time"));
    }
    let context = model.context_length();
    if prompt_tokens.saturating_add(generation_tokens) > context {
        let message = format!(
            "prompt is too long: {prompt_tokens} tokens > {} maximum, with {generation_tokens} to \
             generate in a context of {context}",
            context.saturating_sub(generation_tokens)
        );
        return Err(Error::new(ErrorKind::ContextExceeded, message));
    }
    let cache_bytes =
        layout.cache_bytes(prompt_tokens + generation_tokens).saturating_mul(batch_size as u64);
    if cache_bytes > cache_budget {
        let [needed, left] = [cache_bytes, cache_budget].map(describe_bytes);
        return Err(Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "{batch_size} sequences need {needed} of cache, but the memory limit leaves {left}"
            ),
        ));
    }
    Ok(())
}
