//! The prefix cache: what some sequence has read is not read again.

use std::cell::Cell;
use std::rc::Rc;

use mlxcel_core::KernelChoice;
use mlxcel_core::generate::{DraftSource, Limits, Request};

use crate::support::run::{ROOMY, Run, with_draft};
use crate::support::*;

#[test]
fn a_repeated_prompt_is_not_read_again_by_any_family() {
    for_every_model(|case @ (name, _), model| {
        let mut run = Run::new(model, ROOMY);
        let forks = [&[][..], &[], &[99, 98], &[97, 96]]
            .map(|end| [&prompt(20)[..20 - 3 * end.len()], end].concat());
        let reused = forks.map(|prompt| {
            let output = run.answer(Request::new(&prompt, &up_to(10)));
            assert_eq!(output.tokens, generate(model, &prompt, &up_to(10)), "{case:?}");
            output.reused
        });
        // Recurrent state learns where prompts fork from the first that does.
        let first_fork = if is_recurrent(name) { 0 } else { 14 };
        assert_eq!(reused, [0, 19, first_fork, 14], "{case:?}");
    });
}

#[test]
fn many_samples_push_no_conversation_out_while_bytes_remain() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let mut run = Run::new(model.as_ref(), ROOMY);
    run.answer(Request::new(&prompt(30), &up_to(1)));
    let sampled = Request::new(&[60], &seeded(5, 0));
    let ids = run.scheduler.submit(&sampled, 100).unwrap();
    run.finish(ids[0]);
    assert_eq!(run.answer(Request::new(&prompt(31), &up_to(1))).reused, 30);
}

#[test]
fn each_turn_of_many_recurrent_conversations_reads_only_what_is_new() {
    let model = load(&fixture("jamba"), KernelChoice::Auto);
    let mut run = Run::new(model.as_ref(), ROOMY);
    let mut conversations = Vec::from_iter((0..32).map(|number| vec![60 + number]));
    for turn in 0..3 {
        for tokens in &mut conversations {
            let known = if turn == 0 { 0 } else { tokens.len() - 1 };
            tokens.extend([200 + turn; 6]);
            let output = run.answer(Request::new(tokens, &up_to(3)));
            assert_eq!(output.reused, known);
            tokens.extend(&output.tokens);
        }
    }
}

#[test]
fn a_generation_prompt_that_the_history_drops_costs_no_earlier_turn() {
    for name in ["jamba", "nemotron_h", "mistral", "qwen3_5_text", "lfm2", "gemma4_text"] {
        let model = load(&fixture(name), KernelChoice::Auto);
        let mut run = Run::new(model.as_ref(), ROOMY);
        for turn in 0..6 {
            let history = prompt(20 * turn + 15);
            let tokens = [&history[..], &[1, 2, 3]].concat();
            let output = run
                .answer(Request { generation_prompt_len: 3, ..Request::new(&tokens, &up_to(30)) });
            assert_eq!(output.reused, history.len().saturating_sub(20), "{name}");
            assert_eq!(output.tokens, generate(model.as_ref(), &tokens, &up_to(30)), "{name}");
        }
    }
}

#[test]
fn a_question_that_rewrites_the_tool_calls_before_it_goes_back_only_to_the_last_question() {
    let model = load(&fixture("jamba"), KernelChoice::Auto);
    let mut run = Run::new(model.as_ref(), ROOMY);
    let mut history = prompt(30);
    let mut asked = 0;
    for round in 0..4 {
        history.extend([60 + round; 20]);
        let mut tokens = history.clone();
        let output = run.answer(Request::new(&tokens, &up_to(4)));
        assert_eq!(output.reused, asked);
        asked = tokens.len() - 1;
        let mut answer = output.tokens.clone();
        for _ in 0..4 {
            tokens.extend(answer.into_iter().chain([200; 15]));
            answer = run.answer(Request::new(&tokens, &up_to(4))).tokens.clone();
        }
    }
}

#[test]
fn a_conversation_that_outgrows_the_prefix_cache_reuses_the_part_that_fits() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let budget = model.layout().cache_bytes(450) + 450 * size_of::<u32>() as u64;
    let mut run = Run::new(model.as_ref(), Limits { prefix_cache_bytes: budget, ..ROOMY });
    let reused = [1, 2, 3, 4, 5, 6, 7].map(|turn| {
        let reused = run.answer(Request::new(&prompt(100 * turn), &up_to(1))).reused;
        assert!(run.scheduler.load().prefix_cache_bytes <= budget);
        reused
    });
    assert_eq!(reused, [0, 100, 200, 300, 400, 450, 450]);
}

#[test]
fn requests_that_arrive_together_read_their_common_start_once() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let mut run = Run::new(model.as_ref(), ROOMY);
    let ids = [1, 2, 3].map(|last| run.submit(&[&prompt(50)[..], &[last]].concat(), &up_to(3)));
    assert_eq!(ids.map(|id| run.finish(id).reused), [0, 50, 50]);
}

#[test]
fn a_draft_reads_only_what_is_new_and_once_for_all_samples() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    for name in ["llama", "mistral"] {
        let draft = Rc::new(Counted(load(&fixture(name), KernelChoice::Auto), Cell::new(0)));
        let request = |len: usize, seed: u64| {
            Request::new(&prompt(len), &drafting(DraftSource::Network, 1, &seeded(3, seed)))
        };
        let mut run = Run::with(model.as_ref(), with_draft(draft.clone(), ROOMY));
        run.answer(request(600, 0));
        draft.1.set(0);
        let sampled = request(610, 0);
        let ids = run.scheduler.submit(&sampled, 4).unwrap();
        run.finish(ids[0]);
        // Ten of the prompt, and each sample's first token, from which it drafts the second.
        assert_eq!(draft.1.get(), 10 + 4, "{name}");
    }
}
