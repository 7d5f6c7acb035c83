//! Sends a request's answers, whole or as a stream.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use mlxcel::{Answer, Prompt};

use super::protocol::{Framing, Protocol};
use super::start::{Events, start};
use super::usage::{Usage, UsageTracker};
use crate::error::{ApiError, Result};
use crate::models::Lease;
use crate::request::{GenerationParams, Receipt};
use crate::state::Server;

/// The longest that a stream stays silent: in the queue, during prefill, or while text is held back.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// A request's answers. A client that hangs up drops this, which stops them.
///
/// A reply lives for as long as the client takes to read it, so it must not hold the model.
struct Reply<P, F> {
    protocol: P,
    framing: PhantomData<F>,
    server: Arc<Server>,
    events: Events,
    samples: usize,
    tracker: UsageTracker,
}

pub(crate) async fn respond<P: Protocol<F>, F: Framing>(
    server: Arc<Server>,
    lease: Lease,
    prompts: Vec<Prompt>,
    request: GenerationParams,
    receipt: Receipt,
    protocol: impl FnOnce(&[Answer]) -> P,
) -> Result<Response> {
    let GenerationParams { options, samples, stream, .. } = request;
    let arrived = Some(Instant::now());
    let started = start(&server, &lease, prompts, samples, options, receipt.body_share).await?;
    drop(lease);
    let first_samples = started.answers.iter().step_by(samples);
    let prompt = first_samples.map(|answer| answer.prompt().token_ids.len()).sum();
    let usage = Usage { prompt, ..Usage::default() };
    let reply = Reply {
        protocol: protocol(&started.answers),
        framing: PhantomData,
        events: started.into_events().await?,
        server,
        samples,
        tracker: UsageTracker {
            usage,
            arrived,
            ending: "the client left",
            log_line: receipt.log_line,
        },
    };
    if stream { Ok(reply.stream()) } else { reply.whole().await }
}

impl<P: Protocol<F>, F: Framing> Reply<P, F> {
    /// The frames that the next event gives, or `None` after the last.
    async fn advance(&mut self) -> Result<Option<Vec<F>>> {
        let Some((index, event)) = self.events.recv().await else {
            self.tracker.ending = "finished";
            return Ok(None);
        };
        let event = event.map_err(ApiError::from);
        let event = event.inspect_err(|error| self.tracker.fail(error))?;
        self.tracker.count(&event, index % self.samples == 0, &self.server.metrics);
        Ok(Some(self.protocol.take(index, event, &self.tracker.usage)))
    }

    async fn whole(mut self) -> Result<Response> {
        while self.advance().await?.is_some() {}
        Ok(Json(self.protocol.whole(&self.tracker.usage)).into_response())
    }

    /// Returns the next frames, and the reply itself unless those were its last.
    async fn next_frames(mut self) -> (Vec<F>, Option<Self>) {
        let deadline = tokio::time::Instant::now() + KEEP_ALIVE;
        loop {
            match tokio::time::timeout_at(deadline, self.advance()).await {
                Ok(Ok(Some(frames))) if frames.is_empty() => {}
                Ok(Ok(Some(frames))) => return (frames, Some(self)),
                Ok(Ok(None)) => return (self.protocol.close(Ok(&self.tracker.usage)), None),
                Ok(Err(error)) => return (self.protocol.close(Err(&error)), None),
                Err(_) => return (vec![self.protocol.keep_alive()], Some(self)),
            }
        }
    }

    fn stream(self) -> Response {
        let frames = stream::unfold(Some(self), |reply| async move {
            let (frames, rest) = reply?.next_frames().await;
            Some((stream::iter(frames), rest))
        });
        F::respond(frames.flatten())
    }
}
