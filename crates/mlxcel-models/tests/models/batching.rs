//! The scheduler: a request's tokens depend on nothing else in the batch or in the cache.

use std::cell::RefCell;

use mlx_rs::Array;
use mlxcel_core::generate::{FinishReason, Limits, Options, Request};
use mlxcel_core::{
    Cache, Error, ErrorKind, KernelChoice, LanguageModel, Layout, Result, SequenceId, Step,
};

use crate::run::{ROOMY, Run};
use crate::support::*;

#[test]
fn every_family_answers_as_it_does_alone() {
    for_every_model(|case, model| {
        let mut chunked = seeded(5, 2);
        chunked.prefill_step_size = Some(7);
        let requests = [
            (prompt(30), up_to(9)),
            (prompt(4), seeded(12, 1)),
            ([&prompt(20)[..], &[99; 18]].concat(), chunked),
            (prompt(30), seeded(6, 3)),
            ([&prompt(20)[..], &[98]].concat(), up_to(4)),
        ];
        let mut run = Run::new(model, Limits { batch_size: 4, ..ROOMY });
        let ids = requests.each_ref().map(|(prompt, options)| {
            run.step();
            run.submit(prompt, options)
        });
        for (id, (prompt, options)) in ids.into_iter().zip(&requests) {
            assert_eq!(run.finish(id).tokens, generate(model, prompt, options), "{case:?} {id:?}");
        }
    });
}

#[test]
fn a_repeated_prompt_is_not_read_again_by_any_family() {
    for name in table() {
        let model = load(&fixture(&name), KernelChoice::Auto);
        let mut run = Run::new(model.as_ref(), ROOMY);
        let forks = [&[][..], &[], &[99, 98], &[97, 96]]
            .map(|end| [&prompt(20)[..20 - 3 * end.len()], end].concat());
        let reused = forks.map(|prompt| {
            let id = run.submit(&prompt, &up_to(10));
            assert_eq!(
                run.finish(id).tokens,
                generate(model.as_ref(), &prompt, &up_to(10)),
                "{name}"
            );
            run.outputs[&id].reused
        });
        // State that cannot rewind learns where prompts fork from the first that does.
        assert!(matches!(reused, [0, 19, 0 | 14, 14]), "{name}: {reused:?}");
    }
}

#[test]
fn samples_share_one_prefill_and_sequences_share_each_step() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let watched = Watched::new(model.as_ref());
    let mut run = Run::new(&watched, ROOMY);
    let samples = (0..3).map(|seed| Request::new(&prompt(9), &seeded(3, seed))).collect();
    for (seed, id) in (0..).zip(run.scheduler.submit(&watched, samples).unwrap()) {
        assert_eq!(run.finish(id).tokens, generate(model.as_ref(), &prompt(9), &seeded(3, seed)));
    }
    assert_eq!(*watched.head_rows.borrow(), [1, 3, 3]);
}

#[test]
fn only_a_prompt_that_asks_is_scored() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let (watched, mut scored) = (Watched::new(model.as_ref()), up_to(1));
    scored.prompt_logprobs = true;
    let mut run = Run::new(&watched, ROOMY);
    run.submit(&prompt(30), &up_to(1));
    let id = run.submit(&prompt(12), &scored);
    run.finish(id);
    assert_eq!(*watched.head_rows.borrow(), [1, 11, 1]);
}

#[test]
fn others_decode_while_a_long_prompt_is_read_and_cancelling_stops_it_within_a_step() {
    let (model, mut slow) = (load(&fixture("llama"), KernelChoice::Auto), up_to(1));
    slow.prefill_step_size = Some(10);
    let mut run = Run::new(model.as_ref(), ROOMY);
    let (short, long) = (run.submit(&[60], &up_to(50)), run.submit(&prompt(900), &slow));
    (0..6).for_each(|_| run.step());
    assert_eq!((run.outputs[&short].tokens.len(), run.outputs[&long].tokens.len()), (5, 0));
    [short, long].into_iter().for_each(|id| run.scheduler.cancel(id));
    run.step();
    assert!(run.scheduler.is_idle() && run.outputs[&short].tokens.len() == 5);
    assert!(matches!(run.outputs[&long].outcome, Some(Ok(FinishReason::Cancelled))));
}

#[test]
fn a_small_budget_delays_and_evicts_but_changes_no_token() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let (model, budget) = (model.as_ref(), model.layout().cache_bytes(600));
    let watched = Watched::new(model);
    let mut run = Run::new(&watched, Limits { cache_bytes: budget, ..ROOMY });
    let ids = [1, 2, 3].map(|seed| run.submit(&prompt(5), &seeded(400, seed)));
    let mut running = Vec::new();
    while !run.scheduler.is_idle() {
        run.step();
        running.push(run.scheduler.load().running);
    }
    running.dedup();
    assert_eq!(running[..2], [2, 1], "two start, and one is pushed back");
    for (seed, id) in (1..).zip(ids) {
        assert_eq!(run.finish(id).tokens, generate(model, &prompt(5), &seeded(400, seed)));
    }

    let endless = run.submit(&prompt(590), &Options::default());
    assert_eq!(run.finish(endless).tokens.len(), 10);
    let refusal =
        run.scheduler.submit(model, vec![Request::new(&prompt(600), &up_to(1))]).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_growing_conversation_keeps_the_prefix_cache_within_its_budget() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let budget = model.layout().cache_bytes(700);
    let mut run = Run::new(model.as_ref(), Limits { prefix_cache_bytes: budget, ..ROOMY });
    let reused: Vec<usize> = (1..10)
        .map(|turn| {
            let id = run.submit(&prompt(100 * turn), &up_to(1));
            let reused = run.finish(id).reused;
            assert!(run.scheduler.load().prefix_cache_bytes <= budget);
            reused
        })
        .collect();
    assert!(reused[..4] == [0, 100, 200, 300] && reused[8] < 700, "{reused:?}");
}

/// Fails on any pass that holds position 12 of a sequence, and notes each use of an entry point.
struct Fragile {
    model: Box<dyn LanguageModel>,
    entered: RefCell<Vec<(SequenceId, i32)>>,
}

impl LanguageModel for Fragile {
    fn layout(&self) -> &Layout {
        self.model.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.model.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        if step.positions().to_vec_exact::<i32>()?.contains(&12) {
            return Err(Error::model("unlucky"));
        }
        self.model.hidden_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.model.head(hidden)
    }

    fn forward_last_logits_with_sequence_id(
        &self,
        ids: &Array,
        cache: &mut Cache,
        id: SequenceId,
        last: usize,
    ) -> Result<Array> {
        self.entered.borrow_mut().push((id, ids.dim(1)));
        self.forward_last_logits_with_embeddings_and_sequence_id(ids, None, cache, id, last)
    }
}

#[test]
fn one_failure_in_a_shared_pass_ends_only_its_own_request() {
    let fragile =
        Fragile { model: load(&fixture("jamba"), KernelChoice::Auto), entered: RefCell::default() };
    let mut run = Run::new(&fragile, Limits { prefix_cache_bytes: 0, ..ROOMY });
    let (doomed, innocent) =
        (run.submit(&[70; 10], &up_to(8)), run.submit(&prompt(3), &seeded(8, 1)));
    assert_eq!(
        run.finish(innocent).tokens,
        generate(fragile.model.as_ref(), &prompt(3), &seeded(8, 1))
    );
    assert!(
        matches!(&run.finish(doomed).outcome, Some(Err(error)) if error.to_string() == "unlucky")
    );
    assert_eq!(fragile.entered.borrow()[..2], [(doomed, 10), (innocent, 3)]);
}
