//! A limit on the tokens of a reply's reasoning.

use std::collections::VecDeque;
use std::sync::Arc;

use mlxcel_base::Result;

use super::format::ReplyFormat;
use crate::Tokenizer;
use crate::formats::ReasoningFormat;

/// Follows a reply's tokens, and forces the marker that closes the reasoning once the budget is
/// spent.
#[derive(Clone)]
pub struct ReasoningBudget {
    tokens: usize,
    format: &'static ReasoningFormat,
    tokenizer: Arc<Tokenizer>,
    /// The tokens of the closing marker that are yet to be forced.
    closer: VecDeque<u32>,
    is_open: bool,
    /// The end of the output, in which a marker may be about to complete.
    recent: Vec<u8>,
}

impl ReasoningBudget {
    /// How much of the output's end is kept, which is more than any marker's length.
    const RECENT_BYTES: usize = 64;

    /// Allows `tokens` of reasoning in a reply of this format.
    pub fn new(tokens: usize, reply: &ReplyFormat, tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        let format = reply.open_reasoning.unwrap_or(reply.markup.reasoning);
        let closer = tokenizer.plain_ids(format.close)?.into();
        Ok(Self {
            tokens,
            format,
            tokenizer: tokenizer.clone(),
            closer,
            is_open: reply.open_reasoning.is_some(),
            recent: Vec::new(),
        })
    }

    /// The token that must follow `generated` tokens, once the budget is spent.
    pub fn next_token(&self, generated: usize) -> Option<u32> {
        self.closer.front().copied().filter(|_| self.is_open && generated >= self.tokens)
    }

    /// Takes the token that follows `generated` tokens. Returns true once the reasoning is over, or
    /// can no longer begin.
    pub fn accept(&mut self, token: u32, generated: usize) -> bool {
        if self.next_token(generated) == Some(token) {
            self.closer.pop_front();
        }
        self.recent.extend(self.tokenizer.token_bytes(token));
        let recent = String::from_utf8_lossy(&self.recent);
        if !self.is_open {
            let [recent, open] = [&recent[..], self.format.open].map(str::trim_start);
            // A prompt may leave the first message's header to the model.
            let header = self.format.next_message.unwrap_or_default();
            let body = recent.strip_prefix(header).unwrap_or(recent).trim_start();
            self.is_open = body.starts_with(open);
            return !self.is_open && !open.starts_with(body) && !header.starts_with(recent);
        }
        let is_closed = recent.contains(self.format.close);
        self.recent.drain(..self.recent.len().saturating_sub(Self::RECENT_BYTES));
        is_closed
    }
}
