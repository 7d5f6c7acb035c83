//! What an API does with the events of a request's answers.

use axum::response::sse;
use mlxcel::Event;
use serde_json::Value;

use super::json::RawJson;
use super::usage::Usage;
use crate::error::ApiError;

/// A server-sent event.
pub(crate) type Frame = sse::Event;

pub(crate) trait Protocol: Send + 'static {
    /// What to stream for an event of the answer at `index`.
    fn take(&mut self, index: usize, event: Event, usage: &Usage) -> Vec<Frame>;

    /// What to stream after a silence, so that the client does not time out. Coding agents do not
    /// count an SSE comment as activity.
    fn keep_alive(&mut self) -> Frame;

    /// What ends the stream, after the last event or after an error.
    fn close(self, outcome: Result<&Usage, &ApiError>) -> Vec<Frame>;

    /// The reply after the last event, if it is not streamed.
    fn whole(self, usage: &Usage) -> RawJson;
}

/// An event that is named after its `type`.
pub(crate) fn named_frame(data: &Value) -> Frame {
    Frame::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}
