//! One line of the log for each request. It holds nothing that the client wrote.

use std::fmt::Write;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use crate::stamps::random_id;
use crate::state::Server;

/// It is written when the last who holds it lets go, which for a stream is at its end.
pub(crate) struct LogLine {
    /// The client gets it in a header.
    id: String,
    method: Method,
    route: String,
    arrived: Instant,
    status: OnceLock<StatusCode>,
    /// What became of a request that reached the model.
    outcome: OnceLock<String>,
}

impl LogLine {
    pub fn conclude(&self, outcome: String) {
        _ = self.outcome.set(outcome);
    }
}

impl Drop for LogLine {
    fn drop(&mut self) {
        let status = self.status.get().map_or("unanswered", StatusCode::as_str);
        let seconds = self.arrived.elapsed().as_secs_f64();
        let mut line = format!("{} {} {status} {seconds:.3} s", self.method, self.route);
        if let Some(outcome) = self.outcome.get() {
            _ = write!(line, ", {outcome}");
        }
        tracing::info!("{line} [{}]", self.id);
    }
}

/// Logs and counts every request.
pub(crate) async fn record(
    State(server): State<Arc<Server>>,
    mut request: Request,
    next: Next,
) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str);
    let line = Arc::new(LogLine {
        id: format!("req_{}", random_id(16)),
        method: request.method().clone(),
        route: route.into(),
        arrived: Instant::now(),
        status: OnceLock::new(),
        outcome: OnceLock::new(),
    });
    request.extensions_mut().insert(line.clone());
    let mut response = next.run(request).await;
    let id = HeaderValue::from_str(&line.id).expect("an id is made of letters and digits");
    // OpenAI's name for it, and Anthropic's.
    for name in ["x-request-id", "request-id"] {
        response.headers_mut().insert(name, id.clone());
    }
    server.metrics.count_request(line.route.clone(), response.status());
    _ = line.status.set(response.status());
    response
}
