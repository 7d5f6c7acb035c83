//! Counts what a decode step costs the host.

use std::time::Instant;

use mlx_rs::transforms;
use mlxcel_core::backend::device;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{Event, Limits, Options, Request, Scheduler, Update};
use mlxcel_core::lora::{LoraRows, with_rows};
use mlxcel_core::{Cache, Digest, LanguageModel, Result, SequenceId};

use super::report::{DecodeStep, median};

pub(super) fn decode_step(
    model: &dyn LanguageModel,
    adapter: Option<Digest>,
    options: &Options,
    batch_size: usize,
) -> Result<DecodeStep> {
    let id = SequenceId::default();
    let token = token_row(&[0]);
    let mut cache = Cache::new();
    cache.set_adapter(id, adapter);
    let lora = LoraRows::uniform(adapter);
    let mut times = Vec::new();
    let mut primitives = 0;
    for _ in 0..8 {
        let started = Instant::now();
        let logits = with_rows(&lora, || model.forward_last_logits(&token, &mut cache, 0))?;
        times.push(started.elapsed().as_secs_f64());
        let outputs: Vec<_> = cache.arrays(id).chain([&logits]).collect();
        primitives = device::pending_operations(&outputs).len();
        transforms::eval(outputs)?;
    }
    Ok(DecodeStep {
        primitives,
        batch_primitives: batch_primitives(model, adapter, options, batch_size)?,
        build_seconds: median(&times[1..], |time| *time),
    })
}

/// Counts a step in which nobody joins or leaves. The sequences differ in length, so they need a mask.
fn batch_primitives(
    model: &dyn LanguageModel,
    adapter: Option<Digest>,
    options: &Options,
    batch_size: usize,
) -> Result<usize> {
    let mut options = options.clone();
    options.context_length = Some(usize::MAX);
    let mut scheduler =
        Scheduler::new(Limits { batch_size, cache_bytes: u64::MAX, prefix_cache_bytes: 0 });
    for row in 0..batch_size {
        let request = Request::new(&vec![0; 1 + row % 7], &options);
        scheduler.submit(model, vec![Request { adapter, ..request }])?;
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
