//! One timed run.

use std::time::Instant;

use mlx_rs::{memory, ops, transforms};
use mlxcel_core::backend::device;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{Event, Generation, Scheduler, Update, logits_at_position};
use mlxcel_core::{Batch, Cache, Result, SequenceId, forward};

use super::report::{BenchRun, FullLogitsRun};
use super::workload::Workload;
use crate::request::rate;

/// One sequence, from its prompt to its last token.
pub(super) fn alone(workload: &Workload, prompts: &[Vec<u32>], count: usize) -> Result<BenchRun> {
    let prompt = &prompts[0];
    let request = workload.request(prompt, Some(count));
    let mut cache = Cache::new();
    let started = start_clock()?;
    let mut prefill_time = started.elapsed();
    let mut accepted_tokens = 0;
    for event in Generation::with_config(workload.model, &mut cache, request, workload.config(1))? {
        match event? {
            Event::Prefilled(_) => prefill_time = started.elapsed(),
            Event::Verified { accepted, .. } => accepted_tokens += accepted,
            _ => {}
        }
    }
    Ok(BenchRun {
        prefill_tps: rate(prompt.len(), prefill_time),
        decode_tps: rate(count - 1, started.elapsed() - prefill_time),
        peak_memory_bytes: memory::peak_memory()? as u64,
        accepted_tokens,
        full_logits: None,
    })
}

/// Several sequences in one batch. The first ones decode while the last are still in prefill, so the
/// clock for decoding starts when every prefill has ended.
pub(super) fn together(
    workload: &Workload,
    prompts: &[Vec<u32>],
    count: usize,
) -> Result<BenchRun> {
    let mut scheduler = Scheduler::new(workload.model, workload.config(prompts.len()))?;
    for prompt in prompts {
        scheduler.submit(&workload.request(prompt, None), 1)?;
    }
    let started = start_clock()?;
    let length = prompts[0].len();
    let mut prefilled = 0;
    let mut tokens = 0;
    let mut prefill_time = started.elapsed();
    let mut accepted_tokens = 0;
    let mut failure = None;
    while !scheduler.is_idle() && (prefilled < prompts.len() || tokens < count * prompts.len()) {
        scheduler.step(&mut |_, update| match update {
            Update::Event(Event::Prefilled(len)) => {
                prefilled += usize::from(len == length);
                (tokens, accepted_tokens) = (0, 0);
                prefill_time = started.elapsed();
            }
            Update::Event(Event::Token(_)) => tokens += 1,
            Update::Event(Event::Verified { accepted, .. }) => accepted_tokens += accepted,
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
        accepted_tokens,
        full_logits: None,
    })
}

/// The baseline: a prefill that sends every row through the head.
pub(super) fn with_full_logits(workload: &Workload, prompt: &[u32]) -> Result<FullLogitsRun> {
    let (id, mut cache) = (SequenceId::default(), Cache::new());
    let started = start_clock()?;
    let batch = Batch::single(&cache, id, &token_row(prompt), 0..prompt.len(), workload.adapter)?;
    let logits = forward(workload.model, &batch, &mut cache)?.logits()?;
    let token =
        ops::indexing::argmax_axis(logits_at_position(&logits, prompt.len() - 1)?, -1, false)?;
    transforms::eval([&logits, &token].into_iter().chain(cache.arrays(id)))?;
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
