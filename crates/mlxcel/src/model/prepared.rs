//! A request that is ready for the engine, and has not been sent yet.

use std::sync::Arc;

use mlxcel_core::Result;

use super::answer::Answer;
use crate::engine::{Engine, LanguageWorker, Submission};

/// A request whose prompt is tokenized and whose grammar is compiled. Preparing is slow, and
/// submitting is not, so a server can make room for the request in between.
pub struct PreparedRequest {
    pub(super) engine: Arc<Engine<LanguageWorker>>,
    pub(super) submission: Submission,
    pub(super) answers: Vec<Answer>,
}

impl PreparedRequest {
    /// The length of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.submission.prompt.token_ids.len()
    }

    /// About the memory that the request holds until its answers end, apart from their KV caches.
    pub fn bytes(&self) -> usize {
        self.submission.bytes()
    }

    /// The part of [`Self::bytes`] that the tiles of its images take.
    pub fn tile_bytes(&self) -> usize {
        self.submission.prompt.tile_groups.iter().map(|(_, tiles)| tiles.bytes()).sum()
    }

    /// Starts the request, and returns an answer for each sample. This does not block.
    pub fn submit(self) -> Result<Vec<Answer>> {
        submit_together(&self.engine, vec![self.submission])?;
        Ok(self.answers)
    }
}

/// Sends `submissions` to the scheduler so that all arrive before the same step.
pub(super) fn submit_together(
    engine: &Engine<LanguageWorker>,
    submissions: Vec<Submission>,
) -> Result<()> {
    engine.send(|worker| match worker {
        Ok(worker) => submissions.into_iter().for_each(|submission| worker.accept(submission)),
        Err(error) => submissions.iter().for_each(|submission| submission.refuse(&error)),
    })
}
