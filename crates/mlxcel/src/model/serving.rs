//! What a server does with a model beyond asking it for answers.

use mlxcel_core::Result;

use super::unload::drop_last;
use crate::engine::Submission;
use crate::{Answer, GenerateOptions, Model, Prompt};

/// A prompt that is encoded, and that the engine does not know of yet.
pub struct PreparedPrompt {
    model: Model,
    submission: Submission,
    answers: Vec<Answer>,
}

impl PreparedPrompt {
    /// Its length.
    pub fn tokens(&self) -> usize {
        self.submission.prompt.token_ids.len()
    }

    /// About the memory that it holds until its answers end, and how much of that is images' tiles.
    pub fn bytes(&self) -> (usize, usize) {
        let tiles = self.submission.prompt.tile_groups.iter().map(|(_, piece)| piece.bytes());
        (self.submission.bytes(), tiles.sum())
    }

    /// This does not block.
    pub fn submit(self) -> Result<Vec<Answer>> {
        self.model.engine.submit(vec![self.submission])?;
        Ok(self.answers)
    }
}

impl Model {
    /// The slow half of [`Self::sample`], which gives up between two images if the request
    /// `is_abandoned`.
    #[doc(hidden)]
    pub fn prepare_prompt(
        &self,
        prompt: &Prompt,
        count: usize,
        options: &GenerateOptions,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<PreparedPrompt> {
        let (submission, answers) = self.prepare(prompt, count, options, is_abandoned)?;
        Ok(PreparedPrompt { model: self.clone(), submission, answers })
    }

    /// Waits until every clone and answer is gone, so that it is this thread that waits for the
    /// engine to end, and the memory is free on return.
    #[doc(hidden)]
    pub fn unload(self) {
        drop_last(self, |model| &model.engine);
    }
}
