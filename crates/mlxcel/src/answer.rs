//! An answer while it streams, and when it is whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;

use mlxcel_core::{Result, Sampling};

use crate::FinishReason;
use crate::engine::{self, Engine};

/// How to generate. The default is greedy, until an end token or a full context.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Strings that end the answer, and are left out of it.
    pub stop: Vec<String>,
    /// Goes on past the model's end tokens. No logit changes.
    pub ignore_eos: bool,
    /// Reports each generated token's log-probability.
    pub logprobs: bool,
    /// Reports each prompt token's log-probability, which sends every row through the head.
    pub prompt_logprobs: bool,
    /// The most prompt tokens in one forward pass, if not the device's default.
    pub prefill_step_size: Option<usize>,
}

/// A whole answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The text, without the end token or the stop string.
    pub text: String,
    /// The tokens that the model read.
    pub prompt_token_ids: Vec<u32>,
    /// The tokens that it wrote, with the end token if one stopped it.
    pub token_ids: Vec<u32>,
    /// Why it stopped.
    pub finish_reason: FinishReason,
    /// For each of `token_ids`, the natural log of its probability under the raw logits.
    pub logprobs: Option<Vec<f32>>,
    /// The same for `prompt_token_ids`. Nothing predicts the first.
    pub prompt_logprobs: Option<Vec<Option<f32>>>,
    /// How many prompt tokens the previous answer had left in the cache.
    pub cached_tokens: usize,
    /// The other prompt tokens, a second.
    pub prefill_tps: f64,
    /// Generated tokens after the first, a second.
    pub decode_tps: f64,
    /// The most memory that MLX held during the answer, weights included.
    pub peak_memory_bytes: u64,
}

/// What the engine sends about an answer.
pub(crate) enum Update {
    Text(String),
    Done(Result<Completion>),
}

/// An answer in the making: an iterator over the pieces of its text. Dropping it stops the work.
pub struct Answer {
    updates: Receiver<Update>,
    canceller: Canceller,
    outcome: Option<Result<Completion>>,
    _engine: Arc<Engine>,
}

/// Stops an answer from anywhere, such as a signal handler.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Ends the answer after the current step, with [`FinishReason::Cancelled`].
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl Answer {
    pub(crate) fn new(
        updates: Receiver<Update>,
        canceller: Canceller,
        engine: Arc<Engine>,
    ) -> Self {
        Self { updates, canceller, outcome: None, _engine: engine }
    }

    /// A handle that stops this answer.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Waits for the end, and returns everything, the text already streamed included.
    pub fn finish(mut self) -> Result<Completion> {
        self.by_ref().for_each(drop);
        self.outcome.take().unwrap_or_else(|| Err(engine::stopped()))
    }
}

impl Iterator for Answer {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.outcome.is_some() {
            return None;
        }
        match self.updates.recv().unwrap_or_else(|_| Update::Done(Err(engine::stopped()))) {
            Update::Text(text) => Some(Ok(text)),
            Update::Done(outcome) => self.outcome.insert(outcome).as_ref().err().cloned().map(Err),
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
