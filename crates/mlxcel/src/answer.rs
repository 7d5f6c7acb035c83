//! An answer while it streams, and when it is whole.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use futures_util::{Stream, StreamExt};
use mlxcel_core::Result;

use crate::engine::{self, Engine};
use crate::{EncodedPrompt, FinishReason, Token};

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
    /// For each of `token_ids`, the likeliest ids there with their log-probabilities, the best first.
    pub top_logprobs: Option<Vec<Vec<(u32, f32)>>>,
    /// How many prompt tokens earlier requests had left in the cache.
    pub cached_tokens: usize,
    /// The other prompt tokens, a second.
    pub prefill_tps: f64,
    /// Generated tokens after the first, a second.
    pub decode_tps: f64,
    /// The most memory that MLX held during the answer, weights and other requests included.
    pub peak_memory_bytes: u64,
}

/// A step in the life of an answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The request is valid, and runs or waits its turn. This comes first.
    Accepted,
    /// The prompt's tokens from the second on, if their log-probabilities were asked for.
    PromptScores(Vec<Token>),
    /// A generated token. Its text follows once that is known to be part of the answer.
    Token(Token),
    /// The next piece of the text.
    Text(String),
    /// The whole answer. This comes last.
    Done(Completion),
}

/// An answer in the making: an iterator over the pieces of its text, which blocks for each.
/// Dropping it stops the work.
pub struct Answer {
    events: flume::Receiver<Result<Event>>,
    prompt: Arc<EncodedPrompt>,
    outcome: Option<Result<Completion>>,
    lease: Lease,
}

/// An answer in the making, for async code on any runtime. Dropping it stops the work.
pub struct AnswerStream {
    /// `None` after the last event.
    events: Option<flume::r#async::RecvStream<'static, Result<Event>>>,
    _lease: Lease,
}

/// Keeps the engine alive for an answer, and cancels the answer when dropped.
struct Lease {
    canceller: Canceller,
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
        events: flume::Receiver<Result<Event>>,
        prompt: Arc<EncodedPrompt>,
        canceller: Canceller,
        engine: Arc<Engine>,
    ) -> Self {
        Self { events, prompt, outcome: None, lease: Lease { canceller, _engine: engine } }
    }

    /// The prompt as the model sees it.
    pub fn prompt(&self) -> &EncodedPrompt {
        &self.prompt
    }

    /// A handle that stops this answer.
    pub fn canceller(&self) -> Canceller {
        self.lease.canceller.clone()
    }

    /// Waits for the end, and returns everything, the text already streamed included.
    pub fn finish(mut self) -> Result<Completion> {
        self.by_ref().for_each(drop);
        self.outcome.unwrap_or_else(|| Err(engine::stopped()))
    }

    /// The events that are still to come, without blocking.
    pub fn into_stream(self) -> AnswerStream {
        let events = self.outcome.map_or(self.events, |outcome| {
            let (sender, last) = flume::unbounded();
            _ = sender.send(outcome.map(Event::Done));
            last
        });
        AnswerStream { events: Some(events.into_stream()), _lease: self.lease }
    }
}

impl Iterator for Answer {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.outcome.is_none() {
            match self.events.recv().unwrap_or_else(|_| Err(engine::stopped())) {
                Ok(Event::Text(text)) => return Some(Ok(text)),
                Ok(Event::Done(completion)) => self.outcome = Some(Ok(completion)),
                Ok(_) => {}
                Err(error) => {
                    self.outcome = Some(Err(error.clone()));
                    return Some(Err(error));
                }
            }
        }
        None
    }
}

impl AnswerStream {
    /// Waits for the end, and returns everything, the text already streamed included.
    pub async fn finish(mut self) -> Result<Completion> {
        while let Some(event) = self.next().await {
            if let Event::Done(completion) = event? {
                return Ok(completion);
            }
        }
        Err(mlxcel_core::Error::input("the answer's last event was already taken"))
    }
}

impl Stream for AnswerStream {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let Some(events) = &mut self.events else {
            return Poll::Ready(None);
        };
        let event =
            ready!(events.poll_next_unpin(context)).unwrap_or_else(|| Err(engine::stopped()));
        if matches!(event, Ok(Event::Done(_)) | Err(_)) {
            self.events = None;
        }
        Poll::Ready(Some(event))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
