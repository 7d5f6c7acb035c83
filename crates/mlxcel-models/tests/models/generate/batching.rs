//! The scheduler: a request's tokens depend on nothing else in the batch or in the cache.

use mlxcel_core::generate::{FinishReason, Limits, Options, Request};
use mlxcel_core::{ErrorKind, KernelChoice};

use crate::support::run::{ROOMY, Run, with_kernels};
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
fn samples_share_one_prefill_and_sequences_share_each_step() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let watched = Watched::new(model.as_ref());
    let mut run = Run::new(&watched, ROOMY);
    let sampled = Request::new(&prompt(9), &seeded(3, 0));
    for (seed, id) in (0..).zip(run.scheduler.submit(&sampled, 3).unwrap()) {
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
    let refusal = run.scheduler.submit(&Request::new(&prompt(600), &up_to(1)), 1).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_short_request_gets_its_first_token_within_three_chunks_of_a_long_prompt() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let mut chunked = up_to(2);
    chunked.prefill_step_size = Some(20);
    let mut run = Run::new(model.as_ref(), ROOMY);
    let long = [900, 800].map(|len| run.submit(&prompt(1000)[1000 - len..], &chunked));
    run.step();
    let short = run.submit(&[60, 61, 62], &chunked);
    (0..2).for_each(|_| run.step());
    assert_eq!(run.outputs[&short].tokens, generate(model.as_ref(), &[60, 61, 62], &up_to(1)));
    assert!(run.outputs[&long[0]].tokens.is_empty());
}

#[test]
fn a_sample_whose_leader_hangs_up_reads_the_prompt_itself() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let options = |seed| {
        let mut options = seeded(4, seed);
        options.prefill_step_size = Some(5);
        options
    };
    let mut run = Run::new(model.as_ref(), ROOMY);
    let sampled = Request::new(&prompt(19), &options(0));
    let ids = run.scheduler.submit(&sampled, 3).unwrap();
    run.step();
    run.scheduler.cancel(ids[0]);
    for seed in [1, 2] {
        let expected = generate(model.as_ref(), &prompt(19), &options(seed));
        assert_eq!(run.finish(ids[seed as usize]).tokens, expected);
    }
}

#[test]
fn compiled_chains_score_as_their_parts_do_while_a_batch_grows_and_shrinks() {
    for name in table() {
        let [compiled, plain] = [KernelChoice::Compiled, KernelChoice::Mlx].map(|kernels| {
            let model = load(&fixture(&name), kernels);
            let mut run = Run::with(model.as_ref(), with_kernels(kernels, ROOMY));
            let ids = [1, 5, 2].map(|length| {
                let mut options = up_to(4);
                options.logprobs = true;
                let id = run.submit(&prompt(2 * length)[length..], &options);
                run.step();
                id
            });
            ids.map(|id| run.finish(id).logprobs.clone()).concat()
        });
        let is_close = compiled.iter().zip(&plain).all(|(a, b)| (a - b).abs() < 2e-4);
        assert!(is_close && compiled.len() == 12, "{name}: {compiled:?} is not {plain:?}");
    }
}
