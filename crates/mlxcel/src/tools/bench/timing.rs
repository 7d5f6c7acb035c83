//! One timed run.

use std::time::Instant;

use mlx_rs::{memory, ops, transforms};
use mlxcel_core::backend::device;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{
    Event, Generation, Limits, Options, Request, Scheduler, Update, logits_at_position,
};
use mlxcel_core::lora::{LoraRows, with_rows};
use mlxcel_core::{Cache, Digest, LanguageModel, Result, SequenceId};

use super::report::{BenchRun, FullLogitsRun};
use crate::engine::rate;

pub(super) fn alone(
    model: &dyn LanguageModel,
    adapter: Option<Digest>,
    prompts: &[Vec<u32>],
    mut options: Options,
    count: usize,
) -> Result<BenchRun> {
    let prompt = &prompts[0];
    options.max_tokens = Some(count);
    let mut cache = Cache::new();
    let started = start_clock()?;
    let mut prefill_time = started.elapsed();
    let request = Request { adapter, ..Request::new(prompt, &options) };
    for event in Generation::of(model, &mut cache, request)? {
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

/// Through the scheduler. The first sequences decode while the last are still read, so the clock for
/// decoding starts when all are.
pub(super) fn together(
    model: &dyn LanguageModel,
    adapter: Option<Digest>,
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
        scheduler.submit(model, vec![Request { adapter, ..Request::new(prompt, &options) }])?;
    }
    let started = start_clock()?;
    let length = prompts[0].len();
    let mut read = 0;
    let mut tokens = 0;
    let mut prefill_time = started.elapsed();
    let mut failure = None;
    while !scheduler.is_idle() && (read < prompts.len() || tokens < count * prompts.len()) {
        scheduler.step(model, &mut |_, update| match update {
            Update::Event(Event::Prefilled(len)) => {
                read += usize::from(len == length);
                tokens = 0;
                prefill_time = started.elapsed();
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

pub(super) fn with_full_logits(
    model: &dyn LanguageModel,
    adapter: Option<Digest>,
    prompt: &[u32],
) -> Result<FullLogitsRun> {
    let mut cache = Cache::new();
    cache.set_adapter(SequenceId::default(), adapter);
    let lora = LoraRows::uniform(adapter);
    let started = start_clock()?;
    let logits = with_rows(&lora, || model.forward(&token_row(prompt), &mut cache))?;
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
