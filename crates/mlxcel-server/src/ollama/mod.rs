//! Ollama's API.

mod context;
mod embed;
mod generate;
mod keep_alive;
mod lines;
mod models;
mod options;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::{any, get, post};
use axum::{Json, Router};
use serde_json::json;

use crate::error::ApiError;
use crate::state::Server;

pub(crate) const PREFIX: &str = "/api/";

/// The release of Ollama whose API this follows. Apps compare it to decide which features to use.
const API_VERSION: &str = "0.33.0";

/// The routes that would have a request download, write or delete files, and what to do instead.
const LEFT_TO_COMMANDS: [(&str, &str); 6] = [
    (
        "/api/pull",
        "a request cannot download a model; run `mlxcel models pull HUB_ID` on the command line",
    ),
    (
        "/api/delete",
        "a request cannot delete a model; run `mlxcel models rm HUB_ID` on the command line",
    ),
    (
        "/api/push",
        "a request cannot upload a model; on the command line, `mlxcel convert` writes a folder that you can upload",
    ),
    ("/api/create", NAMING),
    ("/api/copy", NAMING),
    ("/api/blobs/{digest}", NAMING),
];
const NAMING: &str = "a request cannot make a model; on the command line, `mlxcel serve --config FILE` \
    gives one a name and settings, and `mlxcel convert` quantises one";

pub(crate) fn routes() -> Router<Arc<Server>> {
    let version = json!({"version": API_VERSION, "mlxcel_version": env!("CARGO_PKG_VERSION")});
    let routes = Router::new()
        .route("/api/chat", post(generate::chat))
        .route("/api/generate", post(generate::generate))
        .route("/api/embed", post(embed::embed))
        .route("/api/embeddings", post(embed::embed_one))
        .route("/api/tags", get(models::list))
        .route("/api/show", post(models::show))
        .route("/api/ps", get(models::list_loaded))
        .route("/api/version", get(Json(version)));
    LEFT_TO_COMMANDS.into_iter().fold(routes, |routes, (path, advice)| {
        routes.route(path, any(async move || ApiError::fixed(StatusCode::BAD_REQUEST, advice)))
    })
}
