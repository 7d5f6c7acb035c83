//! The generate loop.

use mlxcel_core::backend::device::pending_operations;
use mlxcel_core::backend::ops::{narrow, token_row};
use mlxcel_core::generate::{
    EndThinkBoost, Event, FinishReason, Generation, Request, SchedulerConfig,
};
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
    (options.prompt_logprobs, options.prefill_step_size) = (true, Some(200));
    let mut scores = Vec::new();
    for event in Generation::new(&watched, &mut cache, &tokens, &options).unwrap() {
        match event.unwrap() {
            Event::Scored(tokens) => scores.extend(tokens.iter().filter_map(|token| token.logprob)),
            event => assert!(matches!(event, Event::Reused(0) | Event::Prefilled(_))),
        }
    }
    assert!(watched.head_rows.borrow().iter().all(|&rows| rows <= 64));

    let all = narrow(
        &mlx_rs::nn::log_softmax(full_logits(model.as_ref(), &tokens), -1).unwrap(),
        1,
        0..299,
    )
    .unwrap();
    let expected =
        all.take_along_axis(mlx_rs::Array::from_slice(&tokens[1..], &[1, 299, 1]), -1).unwrap();
    assert_close("scores", &mlx_rs::Array::from_slice(&scores, &[1, 299, 1]), &expected);
}

#[test]
fn generation_ends_at_a_stop_token_a_limit_or_a_full_context() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let free = generate(model.as_ref(), &prompt(4), &up_to(6));
    let mut stopping = up_to(6);
    stopping.stop_tokens = vec![free[2]];
    for (options, context_length, count, reason) in [
        (up_to(6), None, 6, FinishReason::Length),
        (stopping, None, 3, FinishReason::Stop),
        (up_to(6), Some(6), 2, FinishReason::Length),
    ] {
        let (request, mut cache) = (Request::new(&prompt(4), &options), Cache::new());
        let config = SchedulerConfig { context_length, ..SchedulerConfig::default() };
        let mut generation =
            Generation::with_config(model.as_ref(), &mut cache, request, config).unwrap();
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
            "prompt is too long: 1025 tokens > 1023 maximum",
        ),
    ];
    for (tokens, kind, expected) in cases {
        let error =
            Generation::new(model.as_ref(), &mut Cache::new(), &tokens, &up_to(1)).err().unwrap();
        assert!(error.kind() == kind && error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn the_likeliest_tokens_are_those_of_the_raw_logits() {
    let (model, mut cache, mut options) =
        (load(&fixture("llama"), KernelChoice::Auto), Cache::new(), up_to(1));
    (options.logprobs, options.top_logprobs, options.sampling.logit_bias) =
        (true, 3, vec![(77, 100.0)]);
    let events: Vec<_> =
        Generation::new(model.as_ref(), &mut cache, &prompt(5), &options).unwrap().collect();
    let Some(Ok(Event::Token(token))) = events.last() else { panic!("{events:?}") };

    let logprobs =
        mlx_rs::nn::log_softmax(row(&full_logits(model.as_ref(), &prompt(5)), 4), -1).unwrap();
    let mut expected: Vec<(u32, f32)> = (0..).zip(logprobs.to_vec_exact().unwrap()).collect();
    assert!(token.id == 77 && (token.logprob.unwrap() - expected[77].1).abs() < 1e-3);
    expected.sort_by(|a, b| b.1.total_cmp(&a.1));
    assert_eq!(token.top_logprobs.len(), 3);
    for (got, want) in token.top_logprobs.iter().zip(expected) {
        assert!(got.0 == want.0 && (got.1 - want.1).abs() < 1e-3, "{got:?} {want:?}");
    }
}

#[test]
fn the_boost_ends_thinking_where_a_plain_loop_would() {
    let (model, sequence, mut options) =
        (load(&fixture("qwen3"), KernelChoice::Auto), [70, 71, 72], up_to(24));
    options.end_think = Some(EndThinkBoost::new(sequence.to_vec(), 40.0, 2.0).unwrap());
    let mut tokens = prompt(6);
    for position in 0..24 {
        let mut logits: Vec<f32> =
            row(&full_logits(model.as_ref(), &tokens), tokens.len() - 1).to_vec_exact().unwrap();
        if !tokens[6..].windows(3).any(|window| window == sequence) {
            let matched = (0..3).rfind(|&count| tokens[6..].ends_with(&sequence[..count])).unwrap();
            logits[sequence[matched] as usize] += 40.0 * ((position + 1) as f32 / 24.0).powi(2);
        }
        tokens.push(
            (0..320).max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize])).unwrap(),
        );
    }
    assert_eq!(tokens[..28].windows(3).filter(|window| *window == sequence).count(), 1);
    assert_eq!(generate(model.as_ref(), &prompt(6), &options), tokens[6..]);
}

#[test]
fn a_decode_step_for_metal_has_no_mask_no_copy_and_four_products_a_layer() {
    let (model, mut cache) = (load(&fixture("qwen3-mlx4"), KernelChoice::Mlx), Cache::new());
    token_ids(&mut Generation::new(model.as_ref(), &mut cache, &prompt(9), &up_to(3)).unwrap());
    mlxcel_core::backend::device::synchronize().unwrap();
    let address = |cache: &Cache| {
        cache.arrays(DEFAULT).map(|buffer| buffer.as_slice::<f32>().as_ptr()).collect::<Vec<_>>()
    };
    let before = address(&cache);
    let logits = model.forward_last_logits(&token_row(&[60]), &mut cache, 0).unwrap();
    let operations = pending_operations(&[&logits]);
    let count = |name: &str| operations.iter().filter(|operation| *operation == name).count();
    assert_eq!(
        (count("QuantizedMatmul"), count("SliceUpdate")),
        (2 * 4 + 1, 2 * 2),
        "{operations:?}"
    );
    assert_eq!(["Select", "Less", "GreaterEqual"].map(count), [0; 3], "{operations:?}");
    logits.eval().unwrap();
    assert_eq!(address(&cache), before);
}
