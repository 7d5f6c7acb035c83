//! Counts what a decode step costs the host.

use std::cell::Cell;
use std::time::Instant;

use mlx_rs::ops::indexing::argmax_axis;
use mlx_rs::{Array, transforms};
use mlxcel_core::backend::device;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{Event, Scheduler, SchedulerConfig, Update};
use mlxcel_core::{Batch, Cache, LanguageModel, Layout, Result, SequenceId, Step, forward};

use super::report::{DecodeStep, median};
use super::workload::Workload;

pub(super) fn decode_step(workload: &Workload, batch_size: usize) -> Result<DecodeStep> {
    let id = SequenceId::default();
    let token = token_row(&[0]);
    let mut cache = Cache::new();
    let mut times = Vec::new();
    let mut primitives = 0;
    for _ in 0..8 {
        let started = Instant::now();
        let batch = Batch::single(&cache, id, &token, 0..1, workload.adapter)?;
        let logits = forward(workload.model, &batch, &mut cache)?.logits()?;
        times.push(started.elapsed().as_secs_f64());
        let outputs: Vec<_> = cache.arrays(id).chain([&logits]).collect();
        primitives = device::pending_operations(&outputs).len();
        transforms::eval(outputs)?;
    }
    Ok(DecodeStep {
        primitives,
        batch_primitives: batch_primitives(workload, batch_size)?,
        build_seconds: median(&times[1..], |time| *time),
    })
}

/// Counts a step in which nobody joins or leaves. The sequences differ in length, so they need a mask.
fn batch_primitives(workload: &Workload, batch_size: usize) -> Result<usize> {
    let config =
        SchedulerConfig { context_length: Some(usize::MAX), ..workload.config(batch_size) };
    let model = Counted { model: workload.model, primitives: Cell::new(0) };
    let mut scheduler = Scheduler::new(&model as &dyn LanguageModel, config)?;
    for row in 0..batch_size {
        scheduler.submit(&workload.request(&vec![0; 1 + row % 7], None), 1)?;
    }
    let mut full_steps = 0;
    loop {
        let mut tokens = 0;
        let mut failure = None;
        scheduler.step(&mut |_, update| match update {
            Update::Event(Event::Token(_)) => tokens += 1,
            Update::Finished(Err(error)) => failure = Some(error),
            _ => {}
        });
        failure.map_or(Ok(()), Err)?;
        full_steps += usize::from(tokens == batch_size);
        if full_steps == 2 || scheduler.is_idle() {
            return Ok(model.primitives.get());
        }
    }
}

/// A model that notes the nodes in the graph of its last pass, up to the greedy tokens.
struct Counted<'a> {
    model: &'a dyn LanguageModel,
    primitives: Cell<usize>,
}

impl LanguageModel for Counted<'_> {
    fn layout(&self) -> &Layout {
        self.model.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.model.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.model.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        let logits = self.model.head(hidden)?;
        self.primitives.set(device::pending_operations(&[&argmax_axis(&logits, -1, false)?]).len());
        Ok(logits)
    }
}
