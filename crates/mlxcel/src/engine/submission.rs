//! What a caller hands to the engine.

use std::sync::Arc;

use mlxcel_core::{Error, Result, generate};
use mlxcel_text::reply::ReplyFormat;

use crate::request::Rules;
use crate::{Canceller, EncodedPrompt, Event, GenerateOptions, Tokenizer};

/// A prompt, prepared on its caller's thread, and a listener for each sample of it.
pub(crate) struct Submission {
    pub prompt: Arc<EncodedPrompt>,
    pub options: GenerateOptions,
    pub resolved: Arc<generate::Options>,
    pub reading: Option<ReplyFormat>,
    pub rules: Option<Rules>,
    pub tokenizer: Arc<Tokenizer>,
    /// Tokens that an answer is decoded after, and that are not shown.
    pub lead_in: Vec<u32>,
    pub listeners: Vec<(flume::Sender<Result<Event>>, Canceller)>,
}

impl Submission {
    /// About the memory that it holds until its answers end, apart from their caches.
    pub fn bytes(&self) -> usize {
        let shared = self.prompt.bytes()
            + self.reading.as_ref().map_or(0, ReplyFormat::bytes)
            + self.rules.as_ref().map_or(0, Rules::bytes);
        let own = size_of_val(&self.prompt.token_ids[..]) + self.options.bytes();
        shared + self.listeners.len() * own
    }

    pub fn refuse(&self, error: &Error) {
        for (listener, _) in &self.listeners {
            _ = listener.send(Err(error.clone()));
        }
    }
}
