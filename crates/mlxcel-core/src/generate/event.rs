//! What the generate loop reports.

use crate::Result;
use crate::sampling::Token;

/// Something that happened to one sequence.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The first this many tokens of the prompt were in the prefix cache.
    Reused(usize),
    /// Prefill has reached this many tokens of the prompt.
    Prefilled(usize),
    /// The prompt's tokens from the second on, with their log-probabilities.
    Scored(Vec<Token>),
    /// A token of the output.
    Token(Token),
    /// The model has verified a draft. The tokens that it yields follow this event.
    Verified {
        /// The number of draft tokens.
        drafted: usize,
        /// How many of them the model accepted.
        accepted: usize,
    },
}

/// What a scheduler reports of one sequence. The last update is `Finished`.
#[derive(Debug)]
pub enum Update {
    /// The sequence has made progress.
    Event(Event),
    /// The sequence has ended, or failed.
    Finished(Result<FinishReason>),
}

/// Why an output ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum FinishReason {
    /// It reached an end token or a stop string.
    Stop,
    /// It reached the token limit, or filled the context.
    Length,
    /// The caller stopped it.
    Cancelled,
}
