//! What differs between the kinds of completion: how one answer's events become JSON.

use mlxcel::{Completion, Event, FinishReason};
use serde::Serialize;

use super::rollout::PromptFields;
use crate::reply::RawJson;

#[derive(Serialize)]
pub(super) struct Logprobs {
    pub content: Vec<RawJson>,
}

pub(super) trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply, and of a streamed chunk.
    const OBJECTS: [&str; 2];

    /// The entries of `choices` to stream for `event`. What they hold is not sent again.
    fn take(&mut self, event: Event) -> Vec<RawJson>;

    /// The fields about the prompt that stand beside `choices`. Only the first answer is asked for them.
    fn take_shared(&mut self) -> PromptFields {
        PromptFields::default()
    }

    /// The entry for the whole answer, after its last event, if the answer is not streamed.
    fn whole(self, finish_reason: &'static str) -> RawJson;
}

pub(super) fn finish_reason(completion: &Completion) -> &'static str {
    if completion.finish_reason == FinishReason::Length { "length" } else { "stop" }
}
