//! What differs between the two kinds of completion: how one answer's events become JSON.

use mlxcel::{Completion, Event, FinishReason};
use serde_json::Value;

pub(crate) trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply, and of a streamed chunk.
    const OBJECTS: [&str; 2];

    /// The entries of `choices` to stream for `event`, without their index.
    fn take(&mut self, event: &Event) -> Vec<Value>;

    /// The entry for the whole answer, after its last event.
    fn whole(self, completion: &Completion) -> Value;
}

pub(crate) fn finish_reason(completion: &Completion) -> &'static str {
    if completion.finish_reason == FinishReason::Length { "length" } else { "stop" }
}

/// JSON has no infinity, and OpenAI writes this for a token that is all but impossible.
pub(crate) fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}
