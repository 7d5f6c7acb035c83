//! The generate loop.

use mlxcel_core::generate::{Event, FinishReason, Generation};
use mlxcel_core::ops::narrow;
use mlxcel_core::{Cache, ErrorKind, KernelChoice};

use crate::support::*;

#[test]
fn the_next_step_is_queued_before_a_token_is_handed_over() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let (watched, mut cache) = (Watched::new(model.as_ref()), Cache::new());
    let generation = Generation::new(&watched, &mut cache, &prompt(4), &up_to(3)).unwrap();
    let tokens = generation.filter(|event| matches!(event, Ok(Event::Token(_))));
    let steps_queued: Vec<usize> = tokens.map(|_| watched.head_rows.borrow().len()).collect();
    assert_eq!(steps_queued, [2, 3, 3]);
}

#[test]
fn a_prompt_is_scored_in_slices() {
    let (model, tokens) = (load(&fixture("llama"), KernelChoice::Auto), prompt(300));
    let (watched, mut cache, mut options) = (Watched::new(model.as_ref()), Cache::new(), up_to(0));
    (options.prompt_logprobs, options.prefill_step_size) = (true, 200);
    let mut generation = Generation::new(&watched, &mut cache, &tokens, &options).unwrap();
    assert!(token_ids(&mut generation).is_empty());
    assert!(watched.head_rows.borrow().iter().all(|&rows| rows <= 64));

    let all = narrow(
        &mlx_rs::nn::log_softmax(full_logits(model.as_ref(), &tokens), -1).unwrap(),
        1,
        0..299,
    )
    .unwrap();
    let expected =
        all.take_along_axis(mlx_rs::Array::from_slice(&tokens[1..], &[1, 299, 1]), -1).unwrap();
    assert_close(
        "scores",
        &mlx_rs::Array::from_slice(generation.prompt_logprobs().unwrap(), &[1, 299, 1]),
        &expected,
    );
}

#[test]
fn generation_ends_at_a_stop_token_a_limit_or_a_full_context() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let free = generate(model.as_ref(), &prompt(4), &up_to(6));
    let (mut stopping, mut cramped) = (up_to(6), up_to(6));
    (stopping.stop_tokens, cramped.context_length) = (vec![free[2]], Some(6));
    for (options, count, reason) in [
        (up_to(6), 6, FinishReason::Length),
        (stopping, 3, FinishReason::Stop),
        (cramped, 2, FinishReason::Length),
    ] {
        let mut cache = Cache::new();
        let mut generation =
            Generation::new(model.as_ref(), &mut cache, &prompt(4), &options).unwrap();
        assert_eq!(token_ids(&mut generation), free[..count]);
        assert_eq!(generation.finish_reason(), Some(reason));
    }
}

#[test]
fn an_impossible_prompt_is_refused_by_name() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let cases = [
        (vec![], ErrorKind::InvalidInput, "empty"),
        (vec![1, 320], ErrorKind::InvalidInput, "token id 320"),
        (
            prompt(1025),
            ErrorKind::ContextExceeded,
            "1025 tokens, which leaves no room in a context of 1024",
        ),
    ];
    for (tokens, kind, expected) in cases {
        let error =
            Generation::new(model.as_ref(), &mut Cache::new(), &tokens, &up_to(1)).err().unwrap();
        assert!(error.kind() == kind && error.to_string().contains(expected), "{error}");
    }
}
