//! Speculative decoding gives the tokens of plain decoding, in fewer passes.

use std::rc::Rc;

use mlxcel_core::generate::{DraftSource, Generation, Options, Request, SchedulerConfig};
use mlxcel_core::{Cache, KernelChoice, LanguageModel, Precision, Result};

use crate::support::run::{ROOMY, Run, with_draft};
use crate::support::*;

/// A draft model, or `None` for prompt lookup.
type Drafter = Option<Rc<dyn LanguageModel>>;

fn speculate(
    model: &dyn LanguageModel,
    drafter: &Drafter,
    prompt: &[u32],
    options: &Options,
) -> Result<Vec<u32>> {
    let source = if drafter.is_some() { DraftSource::Network } else { DraftSource::Text };
    let request = Request::new(prompt, &drafting(source, 4, options));
    let config = SchedulerConfig { draft_model: drafter.clone(), ..SchedulerConfig::default() };
    Ok(token_ids(&mut Generation::with_config(model, &mut Cache::new(), request, config)?))
}

fn draft(name: &str) -> Drafter {
    Some(Rc::from(load(&fixture(name), KernelChoice::Auto)))
}

#[test]
fn every_family_gives_the_same_tokens() {
    let repeating = prompt(6).repeat(4);
    for_every_model(|case, model| {
        // Its own twin is always right, a stranger with a short window almost never, and a lookup
        // at times. So is the twin that lost a little of its precision.
        let rounded = try_load(&fixture(case.0), Precision::Bf16, case.1).unwrap();
        let drafters = [draft(case.0), draft("mistral"), None, Some(rounded.into())];
        for options in [up_to(20), seeded(20, 5)] {
            let expected = generate(model, &repeating, &options);
            for drafter in &drafters {
                let tokens = speculate(model, drafter, &repeating, &options).unwrap();
                assert_eq!(tokens, expected, "{case:?}");
            }
        }
    });
}

#[test]
fn a_good_draft_is_verified_in_one_pass_even_when_sampling() {
    let model = load(&fixture("gemma2"), KernelChoice::Auto);
    for options in [up_to(14), seeded(14, 1)] {
        let watched = Watched::new(model.as_ref());
        speculate(&watched, &draft("gemma2"), &prompt(9), &options).unwrap();
        assert_eq!(*watched.head_rows.borrow(), [1, 5, 5, 3]);
    }
}

#[test]
fn a_stop_token_within_a_draft_ends_the_output_there() {
    let (model, mut options) = (load(&fixture("llama"), KernelChoice::Auto), up_to(9));
    let free = generate(model.as_ref(), &prompt(4), &options);
    options.stop_tokens = vec![free[2]];
    assert_eq!(
        speculate(model.as_ref(), &draft("llama"), &prompt(4), &options).unwrap(),
        free[..3]
    );
}

#[test]
fn drafts_and_plain_sequences_share_one_pass() {
    for kernels in BOTH_KERNELS {
        let model = load(&fixture("gemma2"), kernels);
        let watched = Watched::new(model.as_ref());
        let twin = Rc::from(load(&fixture("gemma2"), kernels));
        let mut run = Run::with(&watched, with_draft(twin, ROOMY));
        let drafts =
            [(1, DraftSource::Off, 0), (2, DraftSource::Network, 4), (3, DraftSource::Network, 2)];
        let requests = drafts.map(|(seed, source, tokens)| {
            let prompt = [60 + seed as u32; 4];
            (run.submit(&prompt, &drafting(source, tokens, &seeded(11, seed))), prompt, seed)
        });
        for (id, prompt, seed) in requests {
            assert_eq!(run.finish(id).tokens, generate(model.as_ref(), &prompt, &seeded(11, seed)));
        }
        assert_eq!(watched.head_rows.borrow()[..7], [1, 1, 1, 1 + 5 + 3, 1 + 5 + 3, 1 + 3, 1 + 1]);
    }
}
