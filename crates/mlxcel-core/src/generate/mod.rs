//! The generate loop: a prompt in chunks, then one token at a time.

mod boost;
mod choice;
mod decode;
mod diffusion;
mod options;
mod plan;
mod prefill;
mod prefix_cache;
mod scheduler;
mod speculation;
mod task;

pub use boost::{EndThinkBoost, apply_end_think_logit_boost};
use mlx_rs::Array;
pub use options::{DiffusionOptions, Options};
use task::Task;
#[doc(hidden)]
pub use {
    choice::Constraint,
    plan::Limits,
    prefill::PlacedImage,
    scheduler::{Load, Scheduler, Update},
    speculation::{Drafter, check_draft},
    task::Request,
};

use crate::ops::narrow;
use crate::{Cache, Error, LanguageModel, Result, SequenceId};

/// Row `position` of `[B, L, W]`, as `[B, 1, W]`.
pub fn logits_at_position(logits: &Array, position: usize) -> Result<Array> {
    match *logits.shape() {
        [_, length, _] if position < length as usize => {
            narrow(logits, 1, position as i32..position as i32 + 1)
        }
        [_, length, _] => {
            Err(Error::input(format!("position {position} is out of range for {length} rows")))
        }
        _ => Err(Error::input(format!(
            "logits must be [batch, length, width], not {:?}",
            logits.shape()
        ))),
    }
}

/// Something that the loop did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The first this many tokens of the prompt were in the cache.
    Reused(usize),
    /// The model has read this many tokens of the prompt.
    Prefilled(usize),
    /// The prompt's tokens from the second on, with their log-probabilities.
    Scored(Vec<Token>),
    /// The model has chosen a token.
    Token(Token),
}

/// A token, with what was asked about it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Its log-probability under the raw logits.
    pub logprob: Option<f32>,
    /// The likeliest ids at its position with their log-probabilities, the best first.
    pub top_logprobs: Vec<(u32, f32)>,
}

/// Why an output ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum FinishReason {
    /// It reached an end token or a stop string.
    Stop,
    /// It reached the token limit, or filled the context.
    Length,
    /// The caller stopped it.
    Cancelled,
}

/// An output in the making, as an iterator. Dropping it stops the work.
pub struct Generation<'a> {
    model: &'a dyn LanguageModel,
    cache: &'a mut Cache,
    task: Task,
    cached_tokens: usize,
    failed: bool,
}

impl<'a> Generation<'a> {
    /// Checks the request. It runs as the default sequence of `cache`, and whatever start of
    /// `prompt` an earlier generation left there is not read again.
    pub fn new(
        model: &'a dyn LanguageModel,
        cache: &'a mut Cache,
        prompt: &[u32],
        options: &Options,
    ) -> Result<Self> {
        Self::of(model, cache, Request::new(prompt, options))
    }

    #[doc(hidden)]
    pub fn of(
        model: &'a dyn LanguageModel,
        cache: &'a mut Cache,
        request: Request,
    ) -> Result<Self> {
        let task = Task::new(SequenceId::default(), request, model.layout())?;
        let sequence = cache.sequence(task.id);
        let cached_tokens = task.matches(sequence, model.layout()).usable;
        sequence.rewind(cached_tokens);
        Ok(Self { model, cache, task, cached_tokens, failed: false })
    }

    /// How many tokens of the prompt were in the cache already.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// Why the output ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.task.outcome.clone()?.ok()
    }

    fn advance(&mut self) -> Result<()> {
        if self.task.is_decoding() {
            decode::step(self.model, self.cache, &mut [&mut self.task])
        } else {
            self.task.advance_alone(self.model, self.cache, &mut [])
        }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.task.events.is_empty() && self.task.outcome.is_none() {
            if let Err(error) = self.advance() {
                self.task.outcome = Some(Err(error));
            }
        }
        match (self.task.events.pop_front(), &self.task.outcome) {
            (Some(event), _) => Some(Ok(event)),
            (None, Some(Err(error))) if !self.failed => {
                self.failed = true;
                self.cache.remove(self.task.id);
                Some(Err(error.clone()))
            }
            _ => None,
        }
    }
}
