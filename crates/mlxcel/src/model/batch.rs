//! Many prompts at once, with their results in order.

use std::collections::VecDeque;

use mlxcel_core::{Error, Result};

use super::answer::Answer;
use super::prepared::PreparedRequest;
use crate::{Completion, GenerateOptions, Prompt};

/// Requests under way for each place in the batch, so that one long answer leaves none idle.
const LOOKAHEAD: usize = 8;
/// No further request is started while those under way hold this much. Images and grammars are large.
const LOOKAHEAD_BYTES: usize = 128 << 20;

/// One request of a batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchRequest {
    /// What to answer.
    pub prompt: Prompt,
    /// How to answer it.
    pub options: GenerateOptions,
    /// How many answers; see [`Model::sample`](crate::Model::sample).
    pub samples: usize,
}

impl BatchRequest {
    /// A request for one answer.
    pub fn new(prompt: impl Into<Prompt>, options: GenerateOptions) -> Self {
        Self { prompt: prompt.into(), options, samples: 1 }
    }
}

/// Starts requests ahead of the one whose result is due, and yields the results in order. A request
/// that could not be prepared yields its error.
pub(super) fn run_batch<E: From<Error>>(
    batch_size: usize,
    requests: impl Iterator<Item = Result<PreparedRequest, E>>,
) -> impl Iterator<Item = Result<Vec<Completion>, E>> {
    let finish =
        |answers: Vec<Answer>| answers.into_iter().map(|answer| Ok(answer.finish()?)).collect();
    let lookahead = batch_size.saturating_mul(LOOKAHEAD);
    let mut requests = requests.fuse();
    let mut started = VecDeque::<(Result<Vec<Answer>, E>, usize)>::new();
    std::iter::from_fn(move || {
        loop {
            let count = batch_size.min(lookahead - started.len());
            let room = LOOKAHEAD_BYTES.saturating_sub(started.iter().map(|(_, bytes)| bytes).sum());
            let group = start_together(requests.by_ref().take(count), room);
            if group.is_empty() {
                return Some(started.pop_front()?.0.and_then(finish));
            }
            started.extend(group);
        }
    })
}

/// Takes requests until they fill `room` bytes, starts them, and returns each with its bytes.
///
/// If they were submitted one by one, the first would run ahead alone, and the KV cache would be
/// rearranged for each that joined.
fn start_together<E: From<Error>>(
    mut requests: impl Iterator<Item = Result<PreparedRequest, E>>,
    mut room: usize,
) -> Vec<(Result<Vec<Answer>, E>, usize)> {
    let mut prepared = Vec::new();
    let mut group = Vec::new();
    while room > 0
        && let Some(request) = requests.next()
    {
        let bytes = request.as_ref().map_or(0, PreparedRequest::bytes);
        room = room.saturating_sub(bytes);
        group.push((request.map(|request| prepared.push(request)), bytes));
    }
    let mut submitted = PreparedRequest::submit_together(prepared).map(Vec::into_iter);
    let with_answers = |(outcome, bytes): (Result<(), E>, usize)| match &mut submitted {
        Ok(answers) => (outcome.map(|()| answers.next().unwrap_or_default()), bytes),
        Err(error) => (outcome.and(Err(error.clone().into())), 0),
    };
    group.into_iter().map(with_answers).collect()
}
