//! What the loop reports.

/// Something that the loop did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The first this many tokens of the prompt were in the cache.
    Reused(usize),
    /// The model has read this many tokens of the prompt.
    Prefilled(usize),
    /// The prompt's tokens from the second on, with their log-probabilities.
    Scored(Vec<Token>),
    /// The model has chosen a token.
    Token(Token),
    /// The model has checked guesses. The tokens follow.
    Guessed {
        /// How many there were.
        made: usize,
        /// How many of them were right.
        kept: usize,
    },
}

/// A token, with what was asked about it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Its log-probability: under the raw logits, unless the sampling's `logprobs_mode` says otherwise.
    pub logprob: Option<f32>,
    /// The likeliest ids at its position with their log-probabilities, the best first.
    pub top_logprobs: Vec<(u32, f32)>,
    /// Its place among all tokens at its position, from 1. Only a prompt's tokens have one, and only
    /// with `prompt_top_logprobs`.
    pub rank: Option<usize>,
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

impl Token {
    pub(super) fn unscored(id: u32) -> Self {
        Self { id, logprob: None, top_logprobs: Vec::new(), rank: None }
    }
}
