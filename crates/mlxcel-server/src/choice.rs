//! What differs between the two kinds of completion: how one answer's events become JSON.

use mlxcel::{Completion, Event, FinishReason};
use serde::Serialize;
use serde_json::value::RawValue;

/// JSON as text, which takes a tenth of the memory that a tree does.
pub(crate) type Written = Box<RawValue>;

pub(crate) trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply, and of a streamed chunk.
    const OBJECTS: [&str; 2];

    /// The entries of `choices` to stream for `event`. What they hold is then forgotten.
    fn take(&mut self, event: &Event) -> Vec<Written>;

    /// The entry for the whole answer, after its last event, if the answer is not streamed.
    fn whole(self, finish_reason: &'static str) -> Written;
}

pub(crate) fn write(value: &impl Serialize) -> Written {
    serde_json::value::to_raw_value(value).expect("every key of a reply is a string")
}

pub(crate) fn finish_reason(completion: &Completion) -> &'static str {
    if completion.finish_reason == FinishReason::Length { "length" } else { "stop" }
}

/// JSON has no infinity, and OpenAI writes this for a token that is all but impossible.
pub(crate) fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}
