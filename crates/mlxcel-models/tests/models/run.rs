//! A scheduler under test, and what it has reported.

use std::collections::HashMap;

use mlxcel_core::generate::{Event, FinishReason, Limits, Options, Request, Scheduler, Update};
use mlxcel_core::{LanguageModel, Result, SequenceId};

pub const ROOMY: Limits =
    Limits { batch_size: 8, cache_bytes: u64::MAX, prefix_cache_bytes: 1 << 30 };

#[derive(Default)]
pub struct Output {
    pub tokens: Vec<u32>,
    /// Those of a scored prompt, and then those of the tokens.
    pub logprobs: Vec<f32>,
    /// Guesses that were made, and those that were kept.
    pub guesses: [usize; 2],
    /// The passes that checked guesses.
    pub rounds: usize,
    pub reused: usize,
    /// The pieces in which the prompt was read.
    pub chunks: usize,
    pub outcome: Option<Result<FinishReason>>,
}

pub struct Run<'a> {
    model: &'a dyn LanguageModel,
    budget: u64,
    pub scheduler: Scheduler,
    pub outputs: HashMap<SequenceId, Output>,
}

impl<'a> Run<'a> {
    pub fn new(model: &'a dyn LanguageModel, limits: Limits) -> Self {
        Self {
            model,
            budget: limits.cache_bytes,
            scheduler: Scheduler::new(limits),
            outputs: HashMap::new(),
        }
    }

    pub fn submit(&mut self, prompt: &[u32], options: &Options) -> SequenceId {
        self.submit_request(Request::new(prompt, options))
    }

    pub fn submit_request(&mut self, request: Request) -> SequenceId {
        self.scheduler.submit(self.model, vec![request]).unwrap()[0]
    }

    /// Runs one request to its end.
    pub fn answer(&mut self, request: Request) -> &Output {
        let id = self.submit_request(request);
        self.finish(id)
    }

    pub fn step(&mut self) {
        self.scheduler.step(self.model, &mut |id, update| {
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
                Update::Event(Event::Guessed { made, kept }) => {
                    output.guesses = [output.guesses[0] + made, output.guesses[1] + kept];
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
