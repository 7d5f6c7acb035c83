//! What is drafted from known text, who may draft from whose answer, and what no draft costs.

use mlxcel_core::KernelChoice;
use mlxcel_core::generate::{DraftSource, Limits, Options, Request};

use crate::support::run::{ROOMY, Run, with_kernels};
use crate::support::*;

fn by_default(options: &Options) -> Options {
    let mut options = options.clone();
    options.drafts = DraftSource::Auto;
    options
}

/// Greedy, and never the same token twice, so that an answer cannot draft from itself.
fn unrepeating(max_tokens: usize) -> Options {
    let mut options = up_to(max_tokens);
    options.sampling.presence_penalty = 2.0;
    options.sampling.repetition_penalty = 100.0;
    options
}

#[test]
fn every_family_gives_its_plain_tokens_in_a_batch_that_drafts_by_default() {
    for_every_model(|case, model| {
        let requests = [(prompt(6).repeat(4), up_to(30)), (prompt(9), seeded(30, 5))];
        let mut run = Run::with(model, with_kernels(case.1, ROOMY));
        for _ in 0..2 {
            let ids =
                requests.each_ref().map(|(prompt, plain)| run.submit(prompt, &by_default(plain)));
            for (id, (prompt, plain)) in ids.into_iter().zip(&requests) {
                assert_eq!(run.finish(id).tokens, generate(model, prompt, plain), "{case:?}");
            }
        }
    });
}

#[test]
fn an_answer_is_drafted_only_for_those_who_share_its_prefix_cache() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let accepted = |run: &mut Run, salt: &str| {
        let request = Request::new(&prompt(9), &drafting(DraftSource::Text, 8, &unrepeating(40)));
        run.answer(Request { cache_salt: Some(salt.into()), ..request }).accepted
    };
    let mut run = Run::new(model.as_ref(), ROOMY);
    assert_eq!([accepted(&mut run, "one"), accepted(&mut run, "another")], [0, 0]);
    assert!(accepted(&mut run, "one") > 30);
    run.scheduler.forget_prefixes(None);
    assert_eq!(accepted(&mut run, "one"), 0);

    let mut run = Run::new(model.as_ref(), Limits { prefix_cache_bytes: 0, ..ROOMY });
    assert_eq!([accepted(&mut run, "one"), accepted(&mut run, "one")], [0, 0]);
}

#[test]
fn with_mlx_a_repeatable_request_makes_the_same_passes_whatever_came_before() {
    let model = load(&fixture("llama"), KernelChoice::Mlx);
    let plain = unrepeating(40);
    let expected = generate(model.as_ref(), &prompt(9), &plain);
    let (mut with_seed, mut with_option) = (by_default(&plain), by_default(&plain));
    with_seed.sampling.seed = Some(1);
    with_option.repeatable_drafts = true;
    for options in [with_seed, with_option] {
        let watched = Watched::new(model.as_ref());
        let mut run = Run::with(&watched, with_kernels(KernelChoice::Mlx, ROOMY));
        let passes = [(); 3].map(|()| {
            let mut request = Request::new(&prompt(9), &options);
            request.hints.prediction = expected[..20].to_vec();
            assert!((10..20).contains(&run.answer(request).accepted));
            watched.head_rows.take()
        });
        assert!(passes.iter().all(|rows| *rows == passes[0]), "{passes:?}");
    }
}

#[test]
fn a_prediction_is_followed_again_after_an_edit() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let expected = generate(model.as_ref(), &prompt(9), &unrepeating(50));
    let mut request = Request::new(&prompt(9), &drafting(DraftSource::Text, 8, &unrepeating(50)));
    request.hints.prediction = [&expected[..20], &[u32::MAX - 1; 5], &expected[22..]].concat();
    let mut run = Run::new(model.as_ref(), ROOMY);
    let output = run.answer(request);
    assert_eq!(output.tokens, expected);
    assert!(output.accepted >= 38, "{}", output.accepted);
}

#[cfg(target_os = "linux")]
#[test]
fn a_step_with_nothing_to_draft_is_a_plain_step() {
    let model = load(&fixture("llama"), KernelChoice::Mlx);
    let steps = |options: &Options| {
        let mut run = Run::with(model.as_ref(), with_kernels(KernelChoice::Mlx, ROOMY));
        let id = run.submit(&prompt(9), options);
        (0..2).for_each(|_| run.step());
        // Two tokens are sampled by now. A host that does not wait has seen only the first.
        assert_eq!(run.outputs[&id].tokens.len(), 1);
        let step = |_| {
            let mut updates = 0;
            let count = mlxcel_dispatches::count(|| run.scheduler.step(&mut |_, _| updates += 1));
            assert!(count.barriers > 0);
            (count, updates)
        };
        Vec::from_iter((0..12).map(step))
    };
    assert_eq!(steps(&by_default(&unrepeating(30))), steps(&unrepeating(30)));
}
