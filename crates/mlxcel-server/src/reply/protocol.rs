//! What an API does with the events of a request's answers.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{Stream, StreamExt};
use mlxcel::Event;
use serde_json::Value;

use super::json::RawJson;
use super::usage::Usage;
use crate::error::ApiError;

/// A server-sent event.
pub(crate) type Frame = sse::Event;

/// A line of newline-delimited JSON.
pub(crate) struct JsonLine(pub RawJson);

/// What a streamed reply is made of.
pub(crate) trait Framing: Send + Sized + 'static {
    fn respond(frames: impl Stream<Item = Self> + Send + 'static) -> Response;
}

impl Framing for Frame {
    fn respond(frames: impl Stream<Item = Self> + Send + 'static) -> Response {
        Sse::new(frames.map(Ok::<_, Infallible>)).into_response()
    }
}

impl Framing for JsonLine {
    fn respond(frames: impl Stream<Item = Self> + Send + 'static) -> Response {
        // JSON may have a line break only between its tokens, where a space does as well.
        let line = |Self(json)| Ok::<_, Infallible>(json.get().replace(['\n', '\r'], " ") + "\n");
        let body = Body::from_stream(frames.map(line));
        ([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response()
    }
}

pub(crate) trait Protocol<F: Framing = Frame>: Send + 'static {
    /// What to stream for an event of the answer at `index`.
    fn take(&mut self, index: usize, event: Event, usage: &Usage) -> Vec<F>;

    /// What to stream after a silence, so that the client does not time out. Coding agents do not
    /// count an SSE comment as activity.
    fn keep_alive(&mut self) -> F;

    /// What ends the stream, after the last event or after an error.
    fn close(self, outcome: Result<&Usage, &ApiError>) -> Vec<F>;

    /// The reply after the last event, if it is not streamed.
    fn whole(self, usage: &Usage) -> RawJson;
}

/// An event that is named after its `type`.
pub(crate) fn named_frame(data: &Value) -> Frame {
    Frame::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}
