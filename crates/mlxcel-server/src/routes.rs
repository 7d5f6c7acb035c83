//! The table of routes, and those that are answered without the engine.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::middleware;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use mlxcel::Model;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::error::ApiError;
use crate::state::{Server, Settings};
use crate::{chat, completions, connections, guard, log};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const MODELS: &str = "/v1/models";

/// Serves until `shutdown` resolves, and then until the running requests have finished.
pub async fn serve(
    listener: TcpListener,
    model: Model,
    settings: Settings,
    shutdown: impl Future<Output = ()>,
) {
    let server = Arc::new(Server::new(model, settings));
    let routes = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route(MODELS, get(models))
        .route("/v1/models/{*id}", get(model_by_id))
        .route(CHAT, post(chat::complete))
        .route(COMPLETIONS, post(completions::complete))
        .fallback(unknown_route)
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(middleware::from_fn_with_state(server.clone(), guard::check))
        .layer(guard::cors(&server.settings.allowed_origins))
        .layer(middleware::from_fn_with_state(server.clone(), log::record))
        .with_state(server.clone());
    let stop = async {
        shutdown.await;
        server.stopping.cancel();
    };
    tokio::join!(stop, connections::accept_all(listener, routes, server.clone()));
}

async fn health(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    server
        .model
        .status()
        .ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped"))?;
    Ok(Json(json!({"status": "ok"})))
}

async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({"object": "list", "data": [describe_model(&server)]}))
}

/// With one model loaded, its name is not checked.
async fn model_by_id(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(describe_model(&server))
}

fn describe_model(server: &Server) -> Value {
    json!({
        "id": server.settings.name, "object": "model", "created": server.started,
        "owned_by": "mlxcel", "context_length": server.model.context_length(),
    })
}

async fn metrics(State(server): State<Arc<Server>>) -> Response {
    let text = server.metrics.report(&server.model.status().unwrap_or_default());
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response()
}

/// Names the route that a client with another base address, or of ollama's API, is after.
async fn unknown_route(uri: Uri) -> ApiError {
    let path = uri.path().trim_end_matches('/');
    let endings = [
        ("/chat/completions", CHAT),
        ("/chat", CHAT),
        ("/completions", COMPLETIONS),
        ("/completion", COMPLETIONS),
        ("/generate", COMPLETIONS),
        ("/models", MODELS),
        ("/tags", MODELS),
    ];
    let hint = match endings.iter().find(|(ending, _)| path.ends_with(ending)) {
        Some((_, route)) => format!("try {route}, which follows OpenAI's API"),
        None => format!("there are {CHAT}, {COMPLETIONS}, {MODELS}, /health and /metrics"),
    };
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no such route; {hint}"))
}
