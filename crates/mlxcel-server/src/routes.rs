//! The table of routes, and those that are answered without the engine.

use std::io;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, MatchedPath, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use mlxcel::Model;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::error::ApiError;
use crate::state::{Server, Settings};
use crate::{chat, completions, guard};

/// Serves until `shutdown` resolves, and then until the running requests have finished.
pub async fn serve(
    listener: TcpListener,
    model: Model,
    settings: Settings,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let server = Arc::new(Server::new(model, settings));
    let routes = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics))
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
        .layer(middleware::from_fn_with_state(server.clone(), count_request))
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

async fn count_request(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Response {
    let route =
        request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let response = next.run(request).await;
    server.metrics.count_request(route, response.status());
    response
}
