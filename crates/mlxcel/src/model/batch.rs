//! Many prompts at once, with their results in order.

use std::collections::VecDeque;

use mlxcel_core::{Error, Result};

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
        self.try_generate_batch(requests.into_iter().map(Ok))
    }

    /// The same, where making a request can fail. Its error then takes the place of its samples.
    #[doc(hidden)]
    pub fn try_generate_batch<E: From<Error>>(
        &self,
        requests: impl IntoIterator<Item = Result<BatchRequest, E>>,
    ) -> impl Iterator<Item = Result<Vec<Completion>, E>> {
        let start = |request: Result<BatchRequest, E>| -> Result<Vec<Answer>, E> {
            let BatchRequest { prompt, options, samples } = request?;
            Ok(self.sample(prompt, samples, &options)?)
        };
        let finish =
            |answers: Vec<Answer>| answers.into_iter().map(|answer| Ok(answer.finish()?)).collect();
        let mut requests = requests.into_iter().fuse();
        let mut started = VecDeque::new();
        std::iter::from_fn(move || {
            let room = self.batch_size().saturating_mul(LOOKAHEAD) - started.len();
            started.extend(requests.by_ref().take(room).map(start));
            Some(started.pop_front()?.and_then(finish))
        })
    }
}
