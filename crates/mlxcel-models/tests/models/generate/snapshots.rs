//! State that cannot rewind is kept where a request asks, for conversations that start alike.

use mlxcel_core::generate::{Limits, Request};
use mlxcel_core::{DiskCache, DiskKeys, KernelChoice, LanguageModel};
use tempfile::TempDir;

use crate::support::cluster::Cluster;
use crate::support::run::{ROOMY, Run, with_disk};
use crate::support::*;

/// Where the tools end, and the system text after them.
const TOOLS: usize = 20;
const SYSTEM: usize = 100;
/// Together, longer than a window can go back.
const TURNS: u32 = 8;
const TURN: usize = 45;

/// As an agent sends it, with a mark that moves to the end of each turn.
fn turn(conversation: u32, number: u32) -> Request {
    let turns = (0..=number).flat_map(|turn| [60 + 20 * conversation + turn; TURN]);
    let history = Vec::from_iter(prompt(SYSTEM).into_iter().chain(turns));
    Request {
        generation_prompt_len: 3,
        snapshot_points: vec![TOOLS, SYSTEM, history.len() - 2],
        ..Request::new(&[history, vec![1, 2, 3]].concat(), &up_to(3))
    }
}

/// Checks the answer against one from no cache at all.
fn reused(run: &mut Run, model: &dyn LanguageModel, request: Request) -> usize {
    let want = generate(model, &request.tokens, &request.options);
    let output = run.answer(request);
    assert_eq!(output.tokens, want);
    output.reused
}

fn hold_two_conversations(name: &str, mut reused: impl FnMut(Request) -> usize) {
    assert_eq!(reused(turn(0, 0)), 0, "{name}");
    for number in 1..TURNS {
        assert_eq!(reused(turn(0, number)), SYSTEM + TURN * number as usize, "{name}");
    }
    assert_eq!(reused(turn(1, 0)), SYSTEM, "{name}");
    let mut other_system_text = turn(2, 0);
    other_system_text.tokens[TOOLS] += 1;
    assert_eq!(reused(other_system_text), TOOLS, "{name}");
}

const FORGETFUL: [&str; 5] = ["qwen3_5_text", "gemma4_text", "jamba", "lfm2", "llama4_text"];

#[test]
fn a_second_conversation_starts_after_the_system_text_however_long_the_first_was() {
    for name in FORGETFUL {
        for kernels in BOTH_KERNELS {
            let model = load(&fixture(name), kernels);
            let mut run = Run::new(model.as_ref(), ROOMY);
            hold_two_conversations(name, |request| reused(&mut run, model.as_ref(), request));
        }
    }
}

#[test]
fn so_it_does_after_a_restart_before_each_turn() {
    for name in FORGETFUL {
        let model = load(&fixture(name), KernelChoice::Auto);
        let folder = TempDir::new().unwrap();
        hold_two_conversations(name, |request| {
            let keys = DiskKeys { model: [1; 32].into(), draft: None };
            let mut run = Run::with(
                model.as_ref(),
                with_disk(DiskCache::open(folder.path(), u64::MAX, keys).unwrap(), ROOMY),
            );
            reused(&mut run, model.as_ref(), request)
        });
    }
}

#[test]
fn so_it_does_over_two_hosts() {
    for name in ["qwen3_5_text", "gemma3_text"] {
        let whole = load(&fixture(name), KernelChoice::Auto);
        let cluster = Cluster::new(name, KernelChoice::Auto, &[1]);
        let mut run = cluster.run(ROOMY);
        hold_two_conversations(name, |request| reused(&mut run, whole.as_ref(), request));
        drop(run);
        cluster.finish();
    }
}

#[test]
fn with_room_for_two_snapshots_the_next_turn_and_the_next_conversation_each_have_one() {
    let model = load(&fixture("qwen3_5_text"), KernelChoice::Auto);
    let layout = model.layout();
    let tokens = SYSTEM + TURN * TURNS as usize + 6;
    let prefix_cache_bytes =
        layout.cache_bytes(tokens) + 2 * layout.cache_bytes(0) + 4 * tokens as u64;
    let mut run = Run::new(model.as_ref(), Limits { prefix_cache_bytes, ..ROOMY });
    let got = Vec::from_iter((0..TURNS).map(|number| run.answer(turn(0, number)).reused));
    assert_eq!(got[1..], Vec::from_iter((1..TURNS as usize).map(|number| SYSTEM + TURN * number)));
    assert_eq!(reused(&mut run, model.as_ref(), turn(1, 0)), SYSTEM);
}

#[test]
fn any_number_of_points_takes_a_bounded_number_of_snapshots() {
    let model = load(&fixture("jamba"), KernelChoice::Auto);
    let mut run = Run::new(model.as_ref(), ROOMY);
    let request = Request { snapshot_points: (0..2000).collect(), ..turn(0, TURNS) };
    let layout = model.layout();
    let tokens = request.tokens.len() + 2;
    reused(&mut run, model.as_ref(), request);
    let snapshots =
        run.scheduler.load().cache_bytes - layout.cache_bytes(tokens) - 4 * tokens as u64;
    assert_eq!(snapshots, 6 * layout.cache_bytes(0));
}

#[test]
fn points_cost_a_model_that_only_attends_no_pass_and_no_memory() {
    let model = load(&fixture("llama"), KernelChoice::Auto);
    let cost = |request: Request| {
        let mut run = Run::new(model.as_ref(), ROOMY);
        let chunks = run.answer(request).chunks;
        (chunks, run.scheduler.load().cache_bytes)
    };
    assert_eq!(cost(turn(0, 0)), cost(Request { snapshot_points: Vec::new(), ..turn(0, 0) }));
}
