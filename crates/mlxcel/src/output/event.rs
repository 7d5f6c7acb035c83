//! What an answer reports while it runs, and when it is whole.

use crate::{FinishReason, Token};

/// A whole answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The text, without the end token or the stop string.
    pub text: String,
    /// The tokens that the model read.
    pub prompt_token_ids: Vec<u32>,
    /// The tokens that it wrote, with the end token if one stopped it.
    pub token_ids: Vec<u32>,
    /// Why it stopped.
    pub finish_reason: FinishReason,
    /// For each of `token_ids`, the natural log of its probability under the raw logits.
    pub logprobs: Option<Vec<f32>>,
    /// The same for `prompt_token_ids`. Nothing predicts the first.
    pub prompt_logprobs: Option<Vec<Option<f32>>>,
    /// For each of `token_ids`, the likeliest ids there with their log-probabilities, the best first.
    pub top_logprobs: Option<Vec<Vec<(u32, f32)>>>,
    /// How many prompt tokens earlier requests had left in the cache.
    pub cached_tokens: usize,
    /// How many tokens speculation guessed.
    pub draft_tokens: usize,
    /// How many of those were right.
    pub accepted_draft_tokens: usize,
    /// The other prompt tokens, a second.
    pub prefill_tps: f64,
    /// Generated tokens after the first, a second.
    pub decode_tps: f64,
    /// The most memory that MLX held during the answer, weights and other requests included.
    pub peak_memory_bytes: u64,
}

/// A step in the life of an answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The request is valid, and runs or waits its turn. This comes first.
    Accepted,
    /// The prompt's tokens from the second on, if their log-probabilities were asked for.
    PromptScores(Vec<Token>),
    /// A generated token. Its text follows once that is known to be part of the answer.
    Token(Token),
    /// The next piece of the text.
    Text(String),
    /// The whole answer. This comes last.
    Done(Completion),
}
