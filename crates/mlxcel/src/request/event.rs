//! What an answer reports while it runs, and when it is whole.

use mlxcel_text::reply::Delta;

use crate::{FinishReason, Message, ReplyPart, Token};

/// A whole answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The text, without the end token or the stop string.
    pub text: String,
    /// For a chat, `text` split into reasoning, text for the user and whole tool calls.
    pub parts: Vec<ReplyPart>,
    /// The prompt's tokens.
    pub prompt_token_ids: Vec<u32>,
    /// The generated tokens, with the end token if one stopped the answer.
    pub token_ids: Vec<u32>,
    /// Why the answer ended.
    pub finish_reason: FinishReason,
    /// The stop string that ended the answer, if any.
    pub stop_string: Option<String>,
    /// How many of `token_ids` are reasoning, with its markers.
    pub reasoning_tokens: usize,
    /// For each of `token_ids`, the natural log of its probability, under the raw logits by default.
    pub logprobs: Option<Vec<f32>>,
    /// The log-probability of each of `prompt_token_ids`. The first token has none.
    pub prompt_logprobs: Option<Vec<Option<f32>>>,
    /// With `prompt_top_logprobs`, the prompt's tokens from the second on, each with its rank and its
    /// alternatives.
    pub prompt_scores: Option<Vec<Token>>,
    /// For each of `token_ids`, the likeliest ids there with their log-probabilities, the best first.
    pub top_logprobs: Option<Vec<Vec<(u32, f32)>>>,
    /// How many prompt tokens earlier requests had left in the cache.
    pub cached_tokens: usize,
    /// How many draft tokens speculative decoding proposed.
    pub draft_tokens: usize,
    /// How many of the draft tokens the model accepted.
    pub accepted_draft_tokens: usize,
    /// Where experts are read from the disk: how often a layer found one in memory during the answer,
    /// other requests included.
    pub expert_hits: Option<u64>,
    /// How often a layer had to wait for one.
    pub expert_misses: Option<u64>,
    /// Prompt tokens a second, not counting the cached ones.
    pub prefill_tps: f64,
    /// Generated tokens after the first, a second.
    pub decode_tps: f64,
    /// The most memory that MLX held during the answer, weights and other requests included.
    pub peak_memory_bytes: u64,
}

impl Completion {
    /// The answer to a chat as its next message, for any template. A call's arguments are an object,
    /// or a string of JSON if an object would round one of their numbers.
    pub fn message(&self) -> Message {
        mlxcel_text::reply::to_message(&self.parts)
    }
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
    /// For a chat, the next piece of the text again, as reasoning, text for the user or a tool call.
    Part(ReplyPart),
    /// The whole answer. This comes last.
    Done(Completion),
}

impl Event {
    /// The events for what a token has added to an answer: its text, then its parts.
    pub(crate) fn from_delta(Delta { text, parts }: Delta) -> impl Iterator<Item = Self> {
        let text = (!text.is_empty()).then_some(Self::Text(text));
        text.into_iter().chain(parts.into_iter().map(Self::Part))
    }
}
