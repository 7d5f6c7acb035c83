//! A scheduler under test, and what it has reported.

use std::collections::HashMap;
use std::rc::Rc;

use mlxcel_core::generate::{
    Event, FinishReason, Limits, Options, Request, Scheduler, SchedulerConfig, Update,
};
use mlxcel_core::{DiskCache, KernelChoice, LanguageModel, Result, SequenceId};

pub const ROOMY: Limits =
    Limits { batch_size: 8, cache_bytes: u64::MAX, prefix_cache_bytes: 1 << 30 };

#[derive(Default)]
pub struct Output {
    pub tokens: Vec<u32>,
    /// Those of a scored prompt, and then those of the tokens.
    pub logprobs: Vec<f32>,
    pub drafted: usize,
    pub accepted: usize,
    /// The passes that verified a draft.
    pub rounds: usize,
    pub reused: usize,
    /// The pieces in which the prompt was prefilled.
    pub chunks: usize,
    pub outcome: Option<Result<FinishReason>>,
}

pub struct Run<'a> {
    budget: u64,
    pub scheduler: Scheduler<'a>,
    pub outputs: HashMap<SequenceId, Output>,
}

/// A scheduler's defaults, within `limits`.
pub fn within(limits: Limits) -> SchedulerConfig {
    SchedulerConfig { limits, ..SchedulerConfig::default() }
}

pub fn with_kernels(kernels: KernelChoice, limits: Limits) -> SchedulerConfig {
    SchedulerConfig { kernels, ..within(limits) }
}

pub fn with_draft(draft: Rc<dyn LanguageModel>, limits: Limits) -> SchedulerConfig {
    SchedulerConfig { draft_model: Some(draft), ..within(limits) }
}

pub fn with_disk(disk: DiskCache, limits: Limits) -> SchedulerConfig {
    SchedulerConfig { disk_cache: Some(disk), ..within(limits) }
}

impl<'a> Run<'a> {
    pub fn new(model: &'a dyn LanguageModel, limits: Limits) -> Self {
        Self::with(model, within(limits))
    }

    pub fn with(model: &'a dyn LanguageModel, config: SchedulerConfig) -> Self {
        Self {
            budget: config.limits.cache_bytes,
            scheduler: Scheduler::new(model, config).unwrap(),
            outputs: HashMap::new(),
        }
    }

    pub fn submit(&mut self, prompt: &[u32], options: &Options) -> SequenceId {
        self.submit_request(Request::new(prompt, options))
    }

    pub fn submit_request(&mut self, request: Request) -> SequenceId {
        self.scheduler.submit(&request, 1).unwrap()[0]
    }

    /// Runs one request to its end.
    pub fn answer(&mut self, request: Request) -> &Output {
        let id = self.submit_request(request);
        self.finish(id)
    }

    pub fn step(&mut self) {
        self.scheduler.step(&mut |id, update| {
            let output = self.outputs.entry(id).or_default();
            assert!(output.outcome.is_none(), "news after the end");
            match update {
                Update::Event(Event::Token(token)) => {
                    output.tokens.push(token.id);
                    output.logprobs.extend(token.logprob);
                }
                Update::Event(Event::Scored(scores)) => {
                    output.logprobs.extend(scores.iter().flat_map(|token| token.logprob))
                }
                Update::Event(Event::Verified { drafted, accepted }) => {
                    output.drafted += drafted;
                    output.accepted += accepted;
                    output.rounds += 1;
                }
                Update::Event(Event::Reused(count)) => output.reused = count,
                Update::Event(Event::Prefilled(_)) => output.chunks += 1,
                Update::Event(_) => {}
                Update::Finished(outcome) => output.outcome = Some(outcome),
            }
        });
        let held = self.scheduler.load().cache_bytes;
        assert!(held <= self.budget, "the caches hold {held} bytes of {}", self.budget);
    }

    pub fn finish(&mut self, id: SequenceId) -> &Output {
        while !self.scheduler.is_idle() {
            self.step();
        }
        &self.outputs[&id]
    }
}
