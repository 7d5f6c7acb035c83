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
        let finish =
            |answers: Vec<Answer>| answers.into_iter().map(|answer| Ok(answer.finish()?)).collect();
        let mut requests = requests.into_iter().fuse().peekable();
        let mut started = VecDeque::new();
        std::iter::from_fn(move || {
            let lookahead = self.batch_size().saturating_mul(LOOKAHEAD);
            while started.len() < lookahead && requests.peek().is_some() {
                let count = self.batch_size().min(lookahead - started.len());
                started.extend(self.start_together(requests.by_ref().take(count)));
            }
            Some(started.pop_front()?.and_then(finish))
        })
    }

    /// One by one, the first would run ahead alone, and the batch be rearranged for each latecomer.
    fn start_together<E: From<Error>>(
        &self,
        requests: impl Iterator<Item = Result<BatchRequest, E>>,
    ) -> Vec<Result<Vec<Answer>, E>> {
        let mut submissions = Vec::new();
        let prepare = |request: Result<BatchRequest, E>| {
            let BatchRequest { prompt, options, samples } = request?;
            let (submission, answers) = self.prepare(&prompt, samples, &options, &|| false)?;
            submissions.push(submission);
            Ok(answers)
        };
        let group: Vec<Result<Vec<Answer>, E>> = requests.map(prepare).collect();
        if !submissions.is_empty()
            && let Err(error) = self.engine.submit(submissions)
        {
            return group
                .into_iter()
                .map(|answers| answers.and(Err(error.clone().into())))
                .collect();
        }
        group
    }
}
