//! An answer while it streams, for blocking and for async code.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::{Stream, StreamExt};
use mlxcel_core::Result;

use crate::engine::{Engine, LanguageWorker};
use crate::threads::stopped;
use crate::{Canceller, Completion, EncodedPrompt, Event};

/// An answer in the making: an iterator over the pieces of its text, which blocks for each.
/// Dropping it stops the work.
pub struct Answer {
    events: flume::Receiver<Result<Event>>,
    prompt: Arc<EncodedPrompt>,
    outcome: Option<Result<Completion>>,
    guard: AnswerGuard,
}

/// An answer in the making, for async code on any runtime. Dropping it stops the work.
pub struct AnswerStream {
    /// `None` after the last event.
    events: Option<flume::r#async::RecvStream<'static, Result<Event>>>,
    _guard: AnswerGuard,
}

/// Keeps the engine alive for an answer, and cancels the answer when dropped.
struct AnswerGuard {
    canceller: Canceller,
    _engine: Arc<Engine<LanguageWorker>>,
}

impl Answer {
    pub(crate) fn new(
        events: flume::Receiver<Result<Event>>,
        prompt: Arc<EncodedPrompt>,
        canceller: Canceller,
        engine: Arc<Engine<LanguageWorker>>,
    ) -> Self {
        Self { events, prompt, outcome: None, guard: AnswerGuard { canceller, _engine: engine } }
    }

    /// The prompt as the model sees it.
    pub fn prompt(&self) -> &EncodedPrompt {
        &self.prompt
    }

    /// A handle that stops this answer.
    pub fn canceller(&self) -> Canceller {
        self.guard.canceller.clone()
    }

    /// Waits for the end, and returns everything, the text already streamed included.
    pub fn finish(mut self) -> Result<Completion> {
        self.by_ref().for_each(drop);
        self.outcome.unwrap_or_else(|| Err(stopped()))
    }

    /// The events that are still to come, without blocking.
    pub fn into_stream(self) -> AnswerStream {
        let events = self.outcome.map_or(self.events, |outcome| {
            let (sender, last) = flume::unbounded();
            _ = sender.send(outcome.map(Event::Done));
            last
        });
        AnswerStream { events: Some(events.into_stream()), _guard: self.guard }
    }
}

impl Iterator for Answer {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.outcome.is_none() {
            match self.events.recv().unwrap_or_else(|_| Err(stopped())) {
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
        let event = ready!(events.poll_next_unpin(context)).unwrap_or_else(|| Err(stopped()));
        if matches!(event, Ok(Event::Done(_)) | Err(_)) {
            self.events = None;
        }
        Poll::Ready(Some(event))
    }
}

impl Drop for AnswerGuard {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
