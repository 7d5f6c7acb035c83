//! On Metal's branch, a decode step's dispatches do not grow with the batch.

#![cfg(target_os = "linux")]

use std::rc::Rc;

use mlxcel_core::generate::{DraftSource, Limits, Options, SchedulerConfig};
use mlxcel_core::{KernelChoice, LanguageModel};
use mlxcel_dispatches::count;

use crate::support::run::{ROOMY, Run, with_kernels};
use crate::support::*;

/// Every setting that costs an operation, with values of the row's own.
fn own_settings(row: usize) -> Options {
    let mut options = seeded(20, row as u64);
    let amount = row as f32 / 100.0;
    options.sampling.temperature += amount;
    options.sampling.top_p = 0.9 - amount;
    options.sampling.top_k = 5 + row;
    options.sampling.min_p = 0.01 + amount / 10.0;
    options.sampling.repetition_penalty = 1.1 + amount;
    options.sampling.logit_bias = vec![(row as u32, 1.0)];
    options.logprobs = true;
    options.top_logprobs = 1 + row % 3;
    options
}

fn assert_flat(
    case: &str,
    model: &dyn LanguageModel,
    draft: Option<Rc<dyn LanguageModel>>,
    options: impl Fn(usize) -> Options,
) {
    // Sorting the choices of experts, from 64 on, takes a few dispatches more.
    let [one, thirty_two, forty] = [1, 32, 40].map(|batch_size| {
        let config = with_kernels(KernelChoice::Mlx, Limits { batch_size, ..ROOMY });
        let mut run = Run::with(model, SchedulerConfig { draft_model: draft.clone(), ..config });
        for row in 0..batch_size {
            run.submit(&prompt(row + 3 + row % 5)[row..], &options(row));
        }
        (0..3).for_each(|_| run.step());
        assert_eq!(run.scheduler.load().running, batch_size);
        count(|| run.step()).dispatches.len()
    });
    let is_flat = one > 20 && thirty_two <= 2 * one && forty == thirty_two;
    assert!(is_flat, "{case}: {one}, {thirty_two} and {forty} dispatches");
}

#[test]
fn every_family_decodes_a_batch_in_a_fixed_number_of_launches() {
    for name in table() {
        let model = load(&fixture(&name), KernelChoice::Mlx);
        assert_flat(&name, model.as_ref(), None, |_| up_to(20));
        assert_flat(&name, model.as_ref(), None, own_settings);
    }
}

#[test]
fn so_does_a_draft_model() {
    let model = load(&fixture("llama"), KernelChoice::Mlx);
    let draft = Some(Rc::from(load(&fixture("mistral"), KernelChoice::Mlx)));
    assert_flat("draft", model.as_ref(), draft, |_| drafting(DraftSource::Network, 3, &up_to(20)));
}
