//! A request that is ready for the engine, and has not been sent yet.

use std::sync::Arc;

use mlxcel_core::Result;
use mlxcel_core::generate::Request;

use super::answer::Answer;
use crate::engine::{Engine, LanguageWorker};
use crate::request::{Adapter, Session};

/// A request whose prompt is tokenized and whose grammar is compiled. Preparing is slow, and
/// submitting is not, so a server can make room for the request in between.
pub struct PreparedRequest {
    pub(super) engine: Arc<Engine<LanguageWorker>>,
    /// What the scheduler takes.
    pub(super) request: Request,
    /// The adapter that the request names. This handle keeps it installed.
    pub(super) adapter: Option<Adapter>,
    /// The engine's end of each sample.
    pub(super) sessions: Vec<Session>,
    /// The caller's end of each sample.
    pub(super) answers: Vec<Answer>,
    pub(super) bytes: usize,
}

impl PreparedRequest {
    /// The length of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.request.tokens.len()
    }

    /// About the memory that the request holds until its answers end, apart from their KV caches.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The part of [`Self::bytes`] that its tiles and its frames of video and of sound take.
    pub fn tile_bytes(&self) -> usize {
        self.answers[0].prompt().media_bytes()
    }

    /// Starts the request, and returns an answer for each sample. This does not block.
    pub fn submit(self) -> Result<Vec<Answer>> {
        Ok(Self::submit_together(vec![self])?.remove(0))
    }

    /// Starts `requests`, which are all for one model, so that they reach its scheduler before the
    /// same step. Returns the answers of each.
    pub(super) fn submit_together(requests: Vec<Self>) -> Result<Vec<Vec<Answer>>> {
        let Some(engine) = requests.first().map(|first| first.engine.clone()) else {
            return Ok(Vec::new());
        };
        let split = |Self { request, adapter, sessions, answers, .. }| {
            ((request, adapter, sessions), answers)
        };
        let (for_engine, answers): (Vec<_>, _) = requests.into_iter().map(split).unzip();
        engine.send(move |mut worker| {
            for (request, adapter, sessions) in for_engine {
                match &mut worker {
                    Ok(worker) => worker.accept(request, adapter, sessions),
                    Err(error) => {
                        sessions.into_iter().for_each(|session| session.close(Err(error.clone())));
                    }
                }
            }
        })?;
        Ok(answers)
    }
}
