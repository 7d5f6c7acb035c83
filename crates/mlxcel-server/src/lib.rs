//! OpenAI's chat and text completion API over a [`Model`].
//!
//! This crate is a part of the `mlxcel` binary, and makes no promise to other callers.

#![doc(hidden)]

mod chat;
mod choice;
mod completions;
mod error;
mod fields;
mod guard;
mod metrics;
mod reply;
mod tools;

use std::io;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router, middleware};
use error::ApiError;
use metrics::Metrics;
use mlxcel::{Chat, GenerateOptions, Model};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub struct Settings {
    /// What replies call the model.
    pub name: String,
    pub api_key: Option<String>,
    /// The web pages that may call the API; `*` is any.
    pub allowed_origins: Vec<String>,
    /// Sequences that may wait, beyond those that run.
    pub max_queue: usize,
    pub max_request_bytes: usize,
    /// The template and its variables, and a system message for chats that have none.
    pub chat: Chat,
    /// What requests start from.
    pub defaults: GenerateOptions,
}

struct Server {
    model: Model,
    settings: Settings,
    metrics: Metrics,
    /// A permit for each sequence that may run or wait.
    places: Arc<Semaphore>,
    capacity: usize,
    started: u64,
}

/// Serves until `shutdown` resolves, and then until the running requests have finished.
pub async fn serve(
    listener: TcpListener,
    model: Model,
    settings: Settings,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let capacity = model.batch_size().saturating_add(settings.max_queue).min(u32::MAX as usize);
    let places = Semaphore::new(capacity).into();
    let server = Arc::new(Server {
        model,
        settings,
        metrics: Metrics::new(),
        places,
        capacity,
        started: now(),
    });
    let routes = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics::report))
        .route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model_by_id))
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/completions", post(completions::complete))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(DefaultBodyLimit::max(server.settings.max_request_bytes))
        .layer(middleware::from_fn_with_state(server.clone(), guard::check))
        .layer(guard::cors(&server.settings.allowed_origins))
        .layer(middleware::from_fn_with_state(server.clone(), metrics::count))
        .with_state(server);
    // A token must not wait for the packet before it to be acknowledged.
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    axum::serve(listener, routes).with_graceful_shutdown(shutdown).await
}

async fn health(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    server
        .model
        .status()
        .ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped"))?;
    Ok(Json(json!({"status": "ok"})))
}

async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({"object": "list", "data": [server.describe_model()]}))
}

/// With one model loaded, its name is not checked.
async fn model_by_id(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(server.describe_model())
}

impl Server {
    fn describe_model(&self) -> Value {
        json!({
            "id": self.settings.name, "object": "model", "created": self.started, "owned_by": "mlxcel",
            "context_length": self.model.context_length(),
        })
    }
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Letters and digits. Mistral's templates insist on nine of them in a call's id.
fn random_id(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}
