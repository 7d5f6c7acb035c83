//! One line of the log for each request. It holds nothing that the client wrote.

use std::fmt::Write;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use crate::error::ApiError;
use crate::stamps::random_id;

/// The methods that are logged by name. Any other would be the client's own text.
const METHODS: [&str; 7] = ["DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT"];

tokio::task_local! {
    /// The log line of the request that this task is handling.
    static LINE: Arc<LogLine>;
}

/// A request's line in the log. It is written when its last holder drops it, so for a stream at the end.
pub(crate) struct LogLine {
    /// The request's id, which the client gets in a header.
    id: String,
    method: &'static str,
    route: String,
    arrived: Instant,
    status: OnceLock<StatusCode>,
    /// The server's own name for the model.
    model: OnceLock<Arc<str>>,
    /// What became of a request that reached the model.
    outcome: OnceLock<String>,
    cause: OnceLock<String>,
}

impl LogLine {
    pub fn set_outcome(&self, outcome: String) {
        _ = self.outcome.set(outcome);
    }

    pub fn set_cause(&self, error: &ApiError) {
        _ = self.cause.set(error.cause());
    }
}

impl Drop for LogLine {
    fn drop(&mut self) {
        // The chat page asks these many times a second.
        let is_polled = self.route == "/status" || self.route.starts_with("/page/");
        if is_polled && self.status.get().is_some_and(|status| status.as_u16() < 400) {
            return;
        }
        let status = self.status.get().map_or("unanswered", StatusCode::as_str);
        let seconds = self.arrived.elapsed().as_secs_f64();
        let mut line = format!("{} {} {status} {seconds:.3} s", self.method, self.route);
        for detail in [self.outcome.get(), self.cause.get()].into_iter().flatten() {
            _ = write!(line, ", {detail}");
        }
        if let Some(model) = self.model.get() {
            _ = write!(line, ", model {model}");
        }
        tracing::info!("{line} [{}]", self.id);
    }
}

/// Notes which model the current request is for, if there is a request.
pub(crate) fn note_model(name: &Arc<str>) {
    _ = LINE.try_with(|line| line.model.set(name.clone()));
}

/// Logs every request. One that fails before it names a model is logged under `only_model`, if any.
pub(crate) async fn record(
    State(only_model): State<Option<Arc<str>>>,
    mut request: Request,
    next: Next,
) -> Response {
    let method = METHODS.into_iter().find(|known| request.method() == known);
    let line = Arc::new(LogLine {
        id: format!("req_{}", random_id(16)),
        method: method.unwrap_or("OTHER"),
        route: route_of(&request),
        arrived: Instant::now(),
        status: OnceLock::new(),
        model: OnceLock::new(),
        outcome: OnceLock::new(),
        cause: OnceLock::new(),
    });
    request.extensions_mut().insert(line.clone());
    let mut response = LINE.scope(line.clone(), next.run(request)).await;
    if let Some(error) = response.extensions().get() {
        line.set_cause(error);
        if let Some(name) = only_model {
            _ = line.model.set(name);
        }
    }
    let id = HeaderValue::from_str(&line.id).expect("an id is made of letters and digits");
    // The first header is OpenAI's, and the second Anthropic's.
    for name in ["x-request-id", "request-id"] {
        response.headers_mut().insert(name, id.clone());
    }
    _ = line.status.set(response.status());
    response
}

/// The route's pattern, and never the path that the client sent.
pub(crate) fn route_of(request: &Request) -> String {
    request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).into()
}
