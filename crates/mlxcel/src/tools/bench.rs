//! Prefill and decode speed, measured on random tokens.

use std::path::Path;
use std::time::Instant;

use mlx_rs::{memory, ops, transforms};
use mlxcel_core::generate::{
    Event, Generation, Limits, Options, Request, Scheduler, Update, logits_at_position,
};
use mlxcel_core::ops::token_row;
use mlxcel_core::{Cache, Error, ErrorKind, LanguageModel, Layout, Result, SequenceId, device};
use serde::Serialize;

use crate::Loader;
use crate::engine::machine::{self, Machine};
use crate::engine::{self, Checkpoint, Settings, rate};
use crate::hub::Part;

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
        }
    }
}

/// One trial, or the medians of all.
#[derive(Clone, Copy, Debug, Serialize)]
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
pub struct FullLogitsRun {
    /// Prompt tokens a second, up to the first generated token.
    pub prefill_tps: f64,
    /// The most memory that MLX held, weights included.
    pub peak_memory_bytes: u64,
}

/// The results of a benchmark.
#[derive(Clone, Debug, Serialize)]
pub struct BenchReport {
    /// The median of each figure.
    #[serde(flatten)]
    pub median: BenchRun,
    /// The most memory that the process has had resident.
    pub peak_rss_bytes: u64,
    /// `None` for a diffusion model.
    pub decode_step: Option<DecodeStep>,
    /// The type of activations.
    pub dtype: String,
    /// Each trial.
    pub runs: Vec<BenchRun>,
    /// Where it ran.
    pub machine: Machine,
}

/// What one decode step costs the host, which can be counted without the device that runs it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct DecodeStep {
    /// The nodes of one sequence's graph, up to the logits.
    pub primitives: usize,
    /// The nodes of a step of the whole batch through the scheduler, sampling included.
    pub batch_primitives: usize,
    /// The median time to build the graph of one sequence.
    pub build_seconds: f64,
}

impl Loader {
    /// Measures prefill and decode speed on random tokens. Needs no tokenizer.
    #[doc(hidden)]
    pub fn bench(&self, options: &BenchOptions) -> Result<BenchReport> {
        let (settings, options) = (self.settings()?, options.clone());
        let located = self.survey_own(&settings)?;
        let limits = self.limits(&located, 0)?;
        check(&options, &located.layout, &settings, &limits)?;
        self.apply_threads(&settings)?;
        let checkpoint = located.fetch(&[Part::Weights], &settings)?.checkpoint;
        let adapter = self.adapter.clone();
        engine::spawn(move || run(&checkpoint, adapter.as_deref(), &settings, &options))?
            .join()
            .map_err(|_| engine::stopped())?
    }
}

fn run(
    checkpoint: &Checkpoint,
    adapter: Option<&Path>,
    settings: &Settings,
    options: &BenchOptions,
) -> Result<BenchReport> {
    let network = checkpoint.load(settings)?;
    let install = |folder| network.adapters.install(network.adapters.origins().fit(folder)?);
    let _adapter = network.adapters.select(adapter.map(install).transpose()?);
    let model = network.model.as_ref();
    let (mut rng, vocab_size) = (fastrand::Rng::with_seed(0), model.layout().vocab_size() as u32);
    let mut prompt = || (0..options.prompt_tokens).map(|_| rng.u32(..vocab_size)).collect();
    let prompts: Vec<Vec<u32>> = (0..options.batch_size).map(|_| prompt()).collect();
    let mut plain = Options::default();
    (plain.kernels, plain.context_length, plain.mask_token) =
        (settings.kernels, settings.context_length, Some(0));
    plain.prefill_step_size =
        options.compare_full_logits.then_some(options.prompt_tokens).or(options.prefill_step_size);
    let measure = if options.batch_size == 1 { alone } else { together };

    // Alternating the order, ABBA, cancels a steady drift in the machine's speed.
    let trial = |baseline_first: bool| -> Result<BenchRun> {
        let baseline = |now: bool| {
            (now && options.compare_full_logits)
                .then(|| with_full_logits(model, &prompts[0]))
                .transpose()
        };
        let (before, run, after) = (
            baseline(baseline_first)?,
            measure(model, &prompts, plain.clone(), options.generation_tokens)?,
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
        decode_step: model
            .layout()
            .diffusion()
            .is_none()
            .then(|| decode_step(model, &plain, options.batch_size))
            .transpose()?,
        dtype: machine::dtype_name(network.dtype).into(),
        runs,
        machine: Machine::describe(settings.kernels),
    })
}

fn check(
    options: &BenchOptions,
    layout: &Layout,
    settings: &Settings,
    limits: &Limits,
) -> Result<()> {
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
    if batch_size > 1 && layout.diffusion().is_some() {
        return Err(Error::input("a diffusion model runs one sequence at a time"));
    }
    let context = settings.context_length.unwrap_or(layout.context_length());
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
    if cache_bytes > limits.cache_bytes {
        let [needed, left] = [cache_bytes, limits.cache_bytes].map(machine::describe_bytes);
        return Err(Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "{batch_size} sequences need {needed} of cache, but the memory limit leaves {left}"
            ),
        ));
    }
    Ok(())
}

/// Through the scheduler. The first sequences decode while the last are still read, so the clock for
/// decoding starts when all are.
fn together(
    model: &dyn LanguageModel,
    prompts: &[Vec<u32>],
    options: Options,
    count: usize,
) -> Result<BenchRun> {
    let mut scheduler = Scheduler::new(Limits {
        batch_size: prompts.len(),
        cache_bytes: u64::MAX,
        prefix_cache_bytes: 0,
    });
    for prompt in prompts {
        scheduler.submit(model, vec![Request::new(prompt, &options)])?;
    }
    let (started, length) = (start_clock()?, prompts[0].len());
    let (mut read, mut tokens, mut prefill_time, mut failure) = (0, 0, started.elapsed(), None);
    while !scheduler.is_idle() && (read < prompts.len() || tokens < count * prompts.len()) {
        scheduler.step(model, &mut |_, update| match update {
            Update::Event(Event::Prefilled(len)) => {
                (read, tokens, prefill_time) =
                    (read + usize::from(len == length), 0, started.elapsed())
            }
            Update::Event(Event::Token(_)) => tokens += 1,
            Update::Finished(Err(error)) => failure = Some(error),
            _ => {}
        });
    }
    // Each step computes the tokens that the next one reports.
    device::synchronize()?;
    failure.map_or(Ok(()), Err)?;
    Ok(BenchRun {
        prefill_tps: rate(prompts.len() * length, prefill_time),
        decode_tps: rate(tokens, started.elapsed() - prefill_time),
        peak_memory_bytes: memory::peak_memory()? as u64,
        full_logits: None,
    })
}

fn decode_step(
    model: &dyn LanguageModel,
    options: &Options,
    batch_size: usize,
) -> Result<DecodeStep> {
    let (id, token, mut cache) = (SequenceId::default(), token_row(&[0]), Cache::new());
    let (mut times, mut primitives) = (Vec::new(), 0);
    for _ in 0..8 {
        let started = Instant::now();
        let logits = model.forward_last_logits(&token, &mut cache, 0)?;
        times.push(started.elapsed().as_secs_f64());
        let outputs: Vec<_> = cache.arrays(id).chain([&logits]).collect();
        primitives = device::pending_operations(&outputs).len();
        transforms::eval(outputs)?;
    }
    Ok(DecodeStep {
        primitives,
        batch_primitives: batch_primitives(model, options, batch_size)?,
        build_seconds: median(&times[1..], |time| *time),
    })
}

/// Counts a step in which nobody joins or leaves. The sequences differ in length, so they need a mask.
fn batch_primitives(
    model: &dyn LanguageModel,
    options: &Options,
    batch_size: usize,
) -> Result<usize> {
    let mut options = options.clone();
    options.context_length = Some(usize::MAX);
    let mut scheduler =
        Scheduler::new(Limits { batch_size, cache_bytes: u64::MAX, prefix_cache_bytes: 0 });
    for row in 0..batch_size {
        scheduler.submit(model, vec![Request::new(&vec![0; 1 + row % 7], &options)])?;
    }
    let mut full_steps = 0;
    loop {
        let mut tokens = 0;
        let mut failure = None;
        let primitives = scheduler.step_and_count(model, &mut |_, update| match update {
            Update::Event(Event::Token(_)) => tokens += 1,
            Update::Finished(Err(error)) => failure = Some(error),
            _ => {}
        });
        failure.map_or(Ok(()), Err)?;
        full_steps += usize::from(tokens == batch_size);
        if full_steps == 2 || scheduler.is_idle() {
            return Ok(primitives);
        }
    }
}

fn alone(
    model: &dyn LanguageModel,
    prompts: &[Vec<u32>],
    mut options: Options,
    count: usize,
) -> Result<BenchRun> {
    let prompt = &prompts[0];
    options.max_tokens = Some(count);
    let mut cache = Cache::new();
    let started = start_clock()?;
    let mut prefill_time = started.elapsed();
    for event in Generation::new(model, &mut cache, prompt, &options)? {
        if let Event::Prefilled(_) = event? {
            prefill_time = started.elapsed();
        }
    }
    Ok(BenchRun {
        prefill_tps: rate(prompt.len(), prefill_time),
        decode_tps: rate(count - 1, started.elapsed() - prefill_time),
        peak_memory_bytes: memory::peak_memory()? as u64,
        full_logits: None,
    })
}

fn with_full_logits(model: &dyn LanguageModel, prompt: &[u32]) -> Result<FullLogitsRun> {
    let mut cache = Cache::new();
    let started = start_clock()?;
    let logits = model.forward(&token_row(prompt), &mut cache)?;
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
