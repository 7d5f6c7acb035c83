//! Seeded random runs of submissions, hang-ups and preemptions, against each request alone.

use std::path::Path;
use std::rc::Rc;
use std::thread;

use fastrand::Rng;
use mlxcel_core::generate::{
    DraftSource, EndThinkBoost, FinishReason, Limits, Options, Request, SchedulerConfig,
};
use mlxcel_core::{DiskCache, DiskKeys, KernelChoice, LanguageModel, SequenceId};
use tempfile::TempDir;

use super::pipeline::possible_cuts;
use crate::support::cluster::Cluster;
use crate::support::run::{ROOMY, Run, with_kernels};
use crate::support::*;

struct Traffic<'a> {
    requests: usize,
    longest_output: usize,
    limits: Limits,
    /// The folder of a prefix cache on disk, and its size.
    disk: Option<(&'a Path, u64)>,
    hosts: usize,
}

impl Traffic<'_> {
    fn new(requests: usize, longest_output: usize, limits: Limits) -> Self {
        Self { requests, longest_output, limits, disk: None, hosts: 1 }
    }
}

struct Sent {
    id: SequenceId,
    prompt: Vec<u32>,
    options: Options,
}

fn random_options(rng: &mut Rng, longest_output: usize) -> Options {
    let mut options = up_to(rng.usize(longest_output / 3..=longest_output));
    options.prefill_step_size = rng.choice([None, Some(5), Some(16)]).unwrap();
    options.logprobs = rng.bool();
    options.prompt_logprobs = rng.u8(..8) == 0;
    options.stop_tokens = vec![rng.u32(54..310)];
    if rng.u8(..6) == 0 {
        options.end_think = Some(EndThinkBoost::new(vec![70, 71], 30.0, 2.0).unwrap());
    }
    let sampling = &mut options.sampling;
    sampling.seed = Some(rng.u64(..1000));
    sampling.temperature = rng.choice([0.0, 0.7, 1.3]).unwrap();
    sampling.top_k = rng.choice([0, 0, 9]).unwrap();
    sampling.top_p = rng.choice([1.0, 1.0, 0.8]).unwrap();
    sampling.min_p = rng.choice([0.0, 0.0, 0.05]).unwrap();
    sampling.repetition_penalty = rng.choice([1.0, 1.0, 1.3]).unwrap();
    sampling.frequency_penalty = rng.choice([0.0, 0.0, 0.4]).unwrap();
    if rng.bool() {
        sampling.logit_bias = vec![(rng.u32(..320), 2.0)];
    }
    options
}

/// A new prompt, or one that starts as an earlier exchange did.
fn random_prompt(rng: &mut Rng, sent: &[Sent], run: &Run) -> Vec<u32> {
    let mut tokens = Vec::new();
    if let Some(earlier) = rng.choice(sent).filter(|_| rng.u8(..4) > 0) {
        tokens.extend(&earlier.prompt);
        tokens.extend(run.outputs.get(&earlier.id).iter().flat_map(|output| &output.tokens));
        let kept = if rng.bool() { tokens.len() } else { rng.usize(..=tokens.len()) };
        tokens.truncate(kept.min(70));
    }
    let added = rng.usize(usize::from(tokens.is_empty())..20);
    tokens.extend((0..added).map(|_| rng.u32(60..68)));
    tokens
}

/// Returns how often a sequence was pushed back into the queue.
fn drive(name: &str, kernels: KernelChoice, traffic: &Traffic, seed: u64) -> usize {
    let case = format!("{name} {kernels:?}");
    let model: Rc<dyn LanguageModel> = Rc::from(load(&fixture(name), kernels));
    let mut rng = Rng::with_seed(seed);
    let cluster = (traffic.hosts > 1).then(|| {
        let possible = possible_cuts(name);
        let mut cuts = Vec::from_iter((1..traffic.hosts).map(|_| *rng.choice(&possible).unwrap()));
        cuts.sort_unstable();
        Cluster::new(name, kernels, &cuts)
    });
    let keys = DiskKeys { model: [1; 32].into(), draft: Some([2; 32].into()) };
    let config = SchedulerConfig {
        draft_model: Some(model.clone()),
        disk_cache: traffic
            .disk
            .map(|(folder, bytes)| DiskCache::open(folder, bytes, keys).unwrap()),
        ..with_kernels(kernels, traffic.limits)
    };
    let mut run = match &cluster {
        Some(cluster) => cluster.run_with(config),
        None => Run::with(model.as_ref(), config),
    };
    let mut sent: Vec<Sent> = Vec::new();
    let mut cancelled = Vec::new();
    let mut preemptions = 0;

    while sent.len() < traffic.requests || !run.scheduler.is_idle() {
        while sent.len() < traffic.requests && rng.bool() {
            let prompt = random_prompt(&mut rng, &sent, &run);
            let options = random_options(&mut rng, traffic.longest_output);
            let sources =
                [DraftSource::Off, DraftSource::Off, DraftSource::Text, DraftSource::Network];
            let source = rng.choice(sources).unwrap();
            let draft_tokens = if source == DraftSource::Off { 0 } else { rng.usize(1..6) };
            let request = Request::new(&prompt, &drafting(source, draft_tokens, &options));
            let ids = run.scheduler.submit(&request, rng.choice([1, 1, 3]).unwrap()).unwrap();
            for (sample, id) in (0..).zip(ids) {
                let mut options = options.clone();
                options.sampling.seed = options.sampling.seed.map(|seed| seed + sample);
                sent.push(Sent { id, prompt: prompt.clone(), options });
            }
        }
        if rng.usize(..traffic.longest_output) < 2
            && let Some(victim) = rng.choice(&sent)
        {
            run.scheduler.cancel(victim.id);
            cancelled.push(victim.id);
        }
        let waiting = run.scheduler.load().waiting;
        run.step();
        preemptions += usize::from(run.scheduler.load().waiting > waiting);
    }

    for Sent { id, prompt, options } in &sent {
        let output = &run.outputs[id];
        let mut alone = generate_with(kernels, model.as_ref(), prompt, options);
        match output.outcome.clone().unwrap().unwrap() {
            FinishReason::Cancelled => {
                assert!(cancelled.contains(id), "{case} seed {seed} {id:?}");
                alone.truncate(output.tokens.len());
            }
            reason => {
                let stopped = alone.last() == options.stop_tokens.first();
                assert_eq!(reason == FinishReason::Stop, stopped, "{case} seed {seed} {id:?}");
            }
        }
        assert_eq!(output.tokens, alone, "{case} seed {seed} {id:?} {options:?}");
    }
    drop(run);
    if let Some(cluster) = cluster {
        cluster.finish();
    }
    preemptions
}

#[test]
fn every_family_answers_as_it_does_alone_whatever_else_happens() {
    let traffic = Traffic::new(12, 12, ROOMY);
    for (seed, name) in (0..).zip(table()) {
        for kernels in BOTH_KERNELS {
            drive(&name, kernels, &traffic, seed);
        }
    }
}

#[test]
fn long_answers_that_outgrow_a_small_budget_keep_their_tokens() {
    for kernels in BOTH_KERNELS {
        let mut preemptions = 0;
        for (seed, name) in (0..).zip(["llama", "gemma2", "jamba"]) {
            let cache_bytes = 4 * load(&fixture(name), kernels).layout().cache_bytes(290);
            let limits = Limits { cache_bytes, ..ROOMY };
            let traffic = Traffic::new(7, 700, limits);
            preemptions += drive(name, kernels, &traffic, seed);
        }
        assert!(preemptions > 0, "{kernels:?}");
    }
}

#[test]
fn schedulers_that_evict_each_others_files_keep_their_tokens() {
    let limits = Limits { prefix_cache_bytes: 0, ..ROOMY };
    for (seed, name) in (0..).zip(["gemma2", "llama4_text", "deepseek_v3", "phi3", "jamba"]) {
        for kernels in BOTH_KERNELS {
            let folder = TempDir::new().unwrap();
            let bytes = 20 * load(&fixture(name), kernels).layout().cache_bytes(80);
            let disk = Some((folder.path(), bytes));
            let traffic = Traffic { disk, ..Traffic::new(24, 12, limits) };
            thread::scope(|scope| {
                scope.spawn(|| drive(name, kernels, &traffic, seed));
                drive(name, kernels, &traffic, seed);
            });
        }
    }
}

#[test]
fn sequences_keep_their_tokens_as_they_move_from_class_to_class() {
    // A budget that is small for the batch's size makes classes start at 64 tokens.
    let limits = Limits { batch_size: 1 << 20, cache_bytes: 1 << 30, ..ROOMY };
    let traffic = Traffic::new(8, 150, limits);
    for (seed, name) in (0..).zip(["gemma2", "llama4_text", "deepseek_v3", "phi3", "nemotron_h"]) {
        drive(name, KernelChoice::Mlx, &traffic, seed);
    }
}

#[test]
fn every_family_answers_over_three_hosts_as_it_does_alone() {
    let traffic = Traffic { hosts: 3, ..Traffic::new(12, 12, ROOMY) };
    for (seed, name) in (0..).zip(table().iter().filter(|name| !name.contains('-'))) {
        for kernels in BOTH_KERNELS {
            drive(name, kernels, &traffic, seed);
        }
    }
}

#[test]
fn hosts_stay_in_step_through_preemptions_and_moves_between_slabs() {
    for kernels in BOTH_KERNELS {
        let mut preemptions = 0;
        for (seed, name) in (0..).zip(["gemma2", "llama4_text", "jamba"]) {
            let cache_bytes = 4 * load(&fixture(name), kernels).layout().cache_bytes(290);
            let traffic = Traffic::new(7, 700, Limits { cache_bytes, ..ROOMY });
            preemptions += drive(name, kernels, &Traffic { hosts: 3, ..traffic }, seed);
        }
        assert!(preemptions > 0, "{kernels:?}");
    }
}
