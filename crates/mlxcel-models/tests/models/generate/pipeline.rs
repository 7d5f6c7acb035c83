//! A model that is split by layers answers as it does whole.

use mlxcel_core::distributed::Splitter;
use mlxcel_core::generate::{Limits, Options, SchedulerConfig};
use mlxcel_core::{KernelChoice, PipelineStage};

use crate::support::cluster::Transfer::{Received, Sent};
use crate::support::cluster::{Cluster, load_stage};
use crate::support::run::{ROOMY, Run, with_kernels, within};
use crate::support::*;

/// Every layer that a host can start with, and the end.
pub fn possible_cuts(name: &str) -> Vec<usize> {
    let (model, bytes) = load_stage(&fixture(name), KernelChoice::Auto, &PipelineStage::WHOLE);
    let splitter = Splitter::new(model.layout(), bytes, 1).unwrap();
    let mut cuts = Vec::from_iter(splitter.split(&[1 << 40; 16]).iter().map(|layers| layers.end));
    cuts.insert(0, 0);
    cuts.dedup();
    cuts
}

fn in_chunks_of(tokens: usize, mut options: Options) -> Options {
    options.prefill_step_size = Some(tokens);
    options
}

#[test]
fn every_family_gives_the_same_bits_wherever_it_is_cut() {
    let mut options = in_chunks_of(16, seeded(6, 1));
    options.logprobs = true;
    for name in table() {
        for kernels in BOTH_KERNELS {
            let config = || with_kernels(kernels, ROOMY);
            let answer = |mut run: Run| {
                let id = run.submit(&prompt(40), &options);
                let output = run.finish(id);
                assert_eq!(output.tokens.len(), 6, "{name}: {:?}", output.outcome);
                (output.tokens.clone(), output.logprobs.clone())
            };
            let whole = answer(Run::with(load(&fixture(&name), kernels).as_ref(), config()));
            for cut in possible_cuts(&name) {
                let cluster = Cluster::new(&name, kernels, &[cut]);
                assert_eq!(
                    answer(cluster.run_with(config())),
                    whole,
                    "{name} {kernels:?} at {cut}"
                );
                cluster.finish();
            }
        }
    }
}

#[test]
fn a_stage_reads_only_its_own_weights() {
    for name in table() {
        let load = |stage: &PipelineStage| load_stage(&fixture(&name), KernelChoice::Auto, stage);
        let (whole, all_bytes) = load(&PipelineStage::WHOLE);
        let splitter = Splitter::new(whole.layout(), all_bytes, 1).unwrap();
        let mut sum = 0;
        for (rank, layers) in splitter.split(&[1 << 40; 2]).into_iter().enumerate() {
            let stage = PipelineStage { rank, hosts: 2, layers };
            let (_, bytes) = load(&stage);
            // Each has the final norm, whose few bytes count for the first.
            let norm_bytes = bytes - splitter.weight_bytes(&stage);
            assert!(norm_bytes <= rank as u64 * 1024, "{name}: {norm_bytes}");
            sum += bytes - norm_bytes;
        }
        assert_eq!(sum, all_bytes, "{name}");
    }
}

#[test]
fn chunks_follow_each_other_and_only_rows_that_are_read_come_back() {
    // The second host has the last layer, and the third only passes rows on.
    let cluster = Cluster::new("llama", KernelChoice::Auto, &[1, 2]);
    let mut run = cluster.run(ROOMY);
    let id = run.submit(&prompt(75), &in_chunks_of(16, up_to(1)));
    assert_eq!(run.finish(id).tokens.len(), 1);

    let ahead = [Sent(16), Sent(16), Sent(16), Sent(16), Received, Sent(11)];
    assert_eq!(cluster.transfers(0), [&ahead[..], &[Received; 4]].concat());
    for rank in [1, 2] {
        let sent = cluster.transfers(rank).into_iter().filter(|transfer| *transfer != Received);
        assert_eq!(Vec::from_iter(sent), [0, 0, 0, 0, 1].map(Sent));
    }
}

#[test]
fn a_shared_pass_returns_no_row_for_a_prompt_that_goes_on() {
    let cluster = Cluster::new("llama", KernelChoice::Auto, &[1]);
    let mut run = cluster.run(ROOMY);
    run.submit(&prompt(60), &in_chunks_of(16, up_to(1)));
    run.submit(&[70, 71, 72], &up_to(1));
    run.step();
    assert_eq!(cluster.transfers(0), [Sent(16), Received]);
    assert_eq!(cluster.transfers(1)[..2], [Received, Sent(1)]);
}

#[test]
fn one_step_s_tokens_are_cut_so_that_every_host_has_some() {
    let cluster = Cluster::new("llama", KernelChoice::Auto, &[1]);
    let mut run = cluster.run_with(SchedulerConfig { context_length: Some(1000), ..within(ROOMY) });
    run.submit(&prompt(400), &in_chunks_of(2048, up_to(1)));
    run.step();
    assert_eq!(cluster.transfers(0), [Sent(200), Sent(200), Received, Received]);
}

#[test]
fn a_host_without_layers_counts_and_reuses_prefixes_as_the_whole_model_does() {
    for name in ["gemma2", "llama4_text", "jamba", "phi3", "qwen3_next"] {
        let history = |mut run: Run| {
            let mut seen = Vec::new();
            let first = prompt(50);
            let turns = [first.clone(), [&first[..], &[70; 9]].concat(), first[..30].to_vec()];
            for turn in turns.iter().cycle().take(5) {
                let id = run.submit(turn, &up_to(4));
                let output = run.finish(id);
                let answer = (output.reused, output.tokens.clone());
                seen.push((answer, run.scheduler.load().prefix_cache_bytes));
            }
            assert!(seen.iter().any(|((reused, _), _)| *reused > 0), "{name}");
            seen
        };
        let limits = Limits { prefix_cache_bytes: 1 << 20, ..ROOMY };
        let whole = history(Run::new(load(&fixture(name), KernelChoice::Auto).as_ref(), limits));
        let cluster = Cluster::new(name, KernelChoice::Auto, &[0]);
        assert_eq!(history(cluster.run(limits)), whole, "{name}");
        cluster.finish();
    }
}
