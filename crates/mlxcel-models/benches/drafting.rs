//! A step that drafts from text should take the host about as long at any length of context.

#[allow(dead_code, reason = "this benchmark needs no weights")]
mod support;

use std::cell::RefCell;

use criterion::Criterion;
use mlx_rs::{Array, ops};
use mlxcel_core::generate::{
    DraftSource, Event, Options, Request, Scheduler, SchedulerConfig, Update,
};
use mlxcel_core::{LanguageModel, Layout, Step};
use support::{Result, compare_after};

const VOCABULARY: u32 = 512;
const CONTEXTS: [usize; 2] = [100_000, 1000];
const DRAFT_TOKENS: usize = 16;
const STEPS: usize = 20;

/// A model that counts upwards, and has no layers, so that a step is nearly all the host's work.
struct Counter(Layout);

impl LanguageModel for Counter {
    fn layout(&self) -> &Layout {
        &self.0
    }

    fn embed(&self, ids: &Array) -> mlxcel_core::Result<Array> {
        Ok(ids.expand_dims(2)?.as_type::<f32>()?)
    }

    fn hidden_states(&self, embeddings: &Array, _: &mut Step) -> mlxcel_core::Result<Array> {
        Ok(embeddings.clone())
    }

    fn head(&self, hidden: &Array) -> mlxcel_core::Result<Array> {
        let before = (0..VOCABULARY).map(|id| ((id + VOCABULARY - 1) % VOCABULARY) as f32);
        Ok(ops::eq(hidden, Array::from_iter(before, &[VOCABULARY as i32]))?.as_type::<f32>()?)
    }
}

/// A scheduler that has prefilled `context` tokens, which count in runs of 50, and has begun to draft.
fn prefilled(model: &Counter, context: usize) -> Result<Scheduler<'_>> {
    let mut rng = fastrand::Rng::with_seed(0);
    let starts = std::iter::repeat_with(|| rng.u32(..VOCABULARY));
    let runs = starts.flat_map(|start| (start..start + 50).map(|id| id % VOCABULARY));
    let mut options = Options::default();
    options.drafts = DraftSource::Text;
    options.num_draft_tokens = Some(DRAFT_TOKENS);
    options.prefill_step_size = Some(context);
    let mut scheduler = Scheduler::new(model as &dyn LanguageModel, SchedulerConfig::default())?;
    scheduler.submit(&Request::new(&Vec::from_iter(runs.take(context)), &options), 1)?;
    (0..2).for_each(|_| scheduler.step(&mut |_, _| {}));
    Ok(scheduler)
}

fn main() {
    let model = Counter(Layout::new(VOCABULARY as usize, 1 << 20));
    let scheduler = RefCell::new(None);
    let mut criterion = Criterion::default().configure_from_args();
    let prepare = |side: usize| {
        scheduler.replace(Some(prefilled(&model, CONTEXTS[side])?));
        Ok(())
    };
    compare_after(&mut criterion, "drafting", ["100000", "1000"], prepare, |_| {
        let mut drafts = 0;
        let mut count = |_, update| {
            drafts += usize::from(matches!(update, Update::Event(Event::Verified { .. })));
        };
        for scheduler in scheduler.borrow_mut().iter_mut() {
            (0..STEPS).for_each(|_| scheduler.step(&mut count));
        }
        assert!(drafts > STEPS / 2, "only {drafts} steps had a draft");
        Ok(())
    });
    criterion.final_summary();
}
