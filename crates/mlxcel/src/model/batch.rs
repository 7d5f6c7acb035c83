//! Many prompts at once, with their results in order.

use std::collections::VecDeque;

use mlxcel_core::{Error, Result};

use crate::{Answer, Completion, GenerateOptions, Model, Prompt};

/// Requests under way for each place in the batch, so that one long answer leaves none idle.
const LOOKAHEAD: usize = 8;
/// No more are taken ahead while they hold this much, as those with images or grammars soon do.
const LOOKAHEAD_BYTES: usize = 128 << 20;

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
        let mut requests = requests.into_iter().fuse();
        let mut started = VecDeque::<(Result<Vec<Answer>, E>, usize)>::new();
        std::iter::from_fn(move || {
            let lookahead = self.batch_size().saturating_mul(LOOKAHEAD);
            loop {
                let count = self.batch_size().min(lookahead - started.len());
                let room =
                    LOOKAHEAD_BYTES.saturating_sub(started.iter().map(|(_, bytes)| bytes).sum());
                let group = self.start_together(requests.by_ref().take(count), room);
                if group.is_empty() {
                    return Some(started.pop_front()?.0.and_then(finish));
                }
                started.extend(group);
            }
        })
    }

    /// One by one, the first would run ahead alone, and the batch be rearranged for each latecomer.
    /// Takes requests until they fill `room` bytes, and returns each with its bytes.
    fn start_together<E: From<Error>>(
        &self,
        mut requests: impl Iterator<Item = Result<BatchRequest, E>>,
        mut room: usize,
    ) -> Vec<(Result<Vec<Answer>, E>, usize)> {
        let mut submissions = Vec::new();
        let mut group = Vec::new();
        while room > 0
            && let Some(request) = requests.next()
        {
            let mut bytes = 0;
            let answers = request.and_then(|BatchRequest { prompt, options, samples }| {
                let (submission, answers) = self.prepare(&prompt, samples, &options, &|| false)?;
                bytes = submission.bytes();
                submissions.push(submission);
                Ok(answers)
            });
            room = room.saturating_sub(bytes);
            group.push((answers, bytes));
        }
        if !submissions.is_empty()
            && let Err(error) = self.engine.submit(submissions)
        {
            return group
                .into_iter()
                .map(|(answers, _)| (answers.and(Err(error.clone().into())), 0))
                .collect();
        }
        group
    }
}
