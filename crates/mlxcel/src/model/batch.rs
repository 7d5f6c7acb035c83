//! Many prompts at once, with their results in order.

use std::collections::VecDeque;

use mlxcel_core::Result;

use crate::{Answer, Completion, GenerateOptions, Model, Prompt};

/// Requests under way for each place in the batch, so that one long answer leaves none idle.
const LOOKAHEAD: usize = 8;

/// One request of a batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchRequest {
    /// What to answer.
    pub prompt: Prompt,
    /// How.
    pub options: GenerateOptions,
    /// How many answers; see [`Model::sample`].
    pub samples: usize,
}

impl BatchRequest {
    /// A request for one answer.
    pub fn new(prompt: impl Into<Prompt>, options: GenerateOptions) -> Self {
        Self { prompt: prompt.into(), options, samples: 1 }
    }
}

impl Model {
    /// Runs `requests` together, and yields the samples of each, in order. One that fails leaves
    /// the rest alone. Only a bounded number are taken ahead, so there can be any number.
    pub fn generate_batch(
        &self,
        requests: impl IntoIterator<Item = BatchRequest>,
    ) -> impl Iterator<Item = Result<Vec<Completion>>> {
        let (mut requests, mut started) = (requests.into_iter().fuse(), VecDeque::new());
        std::iter::from_fn(move || {
            let room = self.batch_size().saturating_mul(LOOKAHEAD) - started.len();
            let start = |request: BatchRequest| {
                self.sample(request.prompt, request.samples, &request.options)
            };
            started.extend(requests.by_ref().take(room).map(start));
            Some(
                started
                    .pop_front()?
                    .and_then(|answers| answers.into_iter().map(Answer::finish).collect()),
            )
        })
    }
}
