//! What the scheduler's caches hold. `Run` checks the budget after every step.

use std::rc::Rc;

use mlxcel_core::generate::{DraftSource, Limits, Request};
use mlxcel_core::{ErrorKind, KernelChoice};

use crate::own_family::{BYTES_PER_TOKEN, OwnFamily};
use crate::support::run::{ROOMY, Run, with_draft, with_kernels};
use crate::support::*;

#[test]
fn one_long_sequence_does_not_pad_many_short_ones() {
    let model = OwnFamily::new(false);
    let mut run =
        Run::with(&model, with_kernels(KernelChoice::Mlx, Limits { batch_size: 32, ..ROOMY }));
    let long = run.submit(&[1; 16_000], &up_to(1000));
    for row in 0..31 {
        run.submit(&[2 + row; 100], &up_to(1000));
    }
    while run.outputs.get(&long).is_none_or(|output| output.tokens.is_empty()) {
        run.step();
    }
    let load = run.scheduler.load();
    let needed = (16_000 + 31 * 100) * BYTES_PER_TOKEN;
    assert!(load.running == 32 && (needed..3 * needed).contains(&load.cache_bytes), "{load:?}");
}

#[test]
fn an_applications_own_family_is_counted() {
    let model = OwnFamily::new(false);
    let mut run = Run::new(&model, Limits { cache_bytes: 500 * BYTES_PER_TOKEN, ..ROOMY });
    assert_eq!(run.answer(Request::new(&prompt(490), &up_to(99))).tokens.len(), 10);
    let refusal = run.scheduler.submit(&Request::new(&prompt(500), &up_to(1)), 1);
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn short_requests_all_run_at_once_in_little_more_than_they_need() {
    for kernels in BOTH_KERNELS {
        let model = load(&fixture("llama"), kernels);
        let cache_bytes = 32 * model.layout().cache_bytes(30);
        let mut run = Run::new(model.as_ref(), Limits { batch_size: 32, cache_bytes, ..ROOMY });
        let ids = Vec::from_iter((0..32).map(|row| run.submit(&[60 + row; 5], &up_to(20))));
        (0..5).for_each(|_| run.step());
        assert_eq!(run.scheduler.load().running, 32);
        assert!(ids.into_iter().all(|id| run.finish(id).tokens.len() == 20));
    }
}

#[test]
fn those_who_share_a_few_tokens_of_a_long_chat_copy_only_those() {
    for kernels in BOTH_KERNELS {
        let model = load(&fixture("llama"), kernels);
        let cache_bytes = model.layout().cache_bytes(1100 + 32 * 64);
        let mut run = Run::new(model.as_ref(), Limits { batch_size: 24, cache_bytes, ..ROOMY });
        run.answer(Request::new(&prompt(800), &up_to(1)));
        let short = |row: u32| [&prompt(6)[..], &[row]].concat();
        let ids = Vec::from_iter((0..24).map(|row| run.submit(&short(row), &up_to(9))));
        run.step();
        assert_eq!(run.scheduler.load().running, 24);
        assert!(ids.into_iter().all(|id| run.finish(id).reused == 6));
        assert_eq!(run.answer(Request::new(&prompt(800), &up_to(1))).reused, 799);
    }
}

#[test]
fn a_drafts_cache_is_counted_and_is_given_up_where_only_the_models_fits() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let draft = Rc::from(load(&fixture("llama"), KernelChoice::Auto));
    let one_cache = model.layout().cache_bytes(320);
    for (cache_bytes, held) in [(2 * one_cache, 2 * one_cache), (2 * one_cache - 1, one_cache)] {
        let mut run = Run::with(
            model.as_ref(),
            with_draft(Rc::clone(&draft), Limits { cache_bytes, ..ROOMY }),
        );
        let id = run.submit(&prompt(300), &drafting(DraftSource::Network, 3, &up_to(20)));
        (0..3).for_each(|_| run.step());
        assert_eq!(run.scheduler.load().cache_bytes, held);
        assert_eq!(run.finish(id).tokens, generate(model.as_ref(), &prompt(300), &up_to(20)));
    }
}

#[test]
fn an_idle_scheduler_holds_no_slab_and_no_spare_room() {
    let model = load(&fixture("llama"), KernelChoice::Mlx);
    let mut run = Run::new(model.as_ref(), ROOMY);
    let ids = [60, 61].map(|token| run.submit(&[token; 5], &up_to(6)));
    run.finish(ids[0]);
    let tokens = 2 * (5 + 6 - 1);
    let expected = model.layout().cache_bytes(tokens) + (tokens * size_of::<u32>()) as u64;
    assert_eq!(run.scheduler.load().cache_bytes, expected);
}
