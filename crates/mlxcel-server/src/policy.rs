//! The routes by which a trainer hands over a new policy, as vLLM and prime-rl name them. All are off
//! without `--allow-updates-from`.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::models::{Change, CheckedFolder, UpdateRoot};
use crate::request::{Fields, Query, Received};
use crate::state::Server;

/// Bounds an adapter's name, because the error for an unknown model lists every name.
const MAX_NAME_BYTES: usize = 1024;

type Reply = Result<Json<Value>>;

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/update_weights", post(update_weights))
        .route("/v1/load_lora_adapter", post(load_adapter))
        // As prime-rl spells it.
        .route("/load_lora_adapter", post(load_adapter))
        .route("/v1/unload_lora_adapter", post(unload_adapter))
        .route("/reset_prefix_cache", post(reset_prefix_cache))
        // As TRL spells it.
        .route("/reset_prefix_cache/", post(reset_prefix_cache))
        .route("/pause", post(pause))
        .route("/resume", post(resume))
        .route("/is_paused", get(is_paused))
}

/// An extractor that succeeds only if the server has `--allow-updates-from`.
struct Allowed(UpdateRoot);

impl FromRequestParts<Arc<Server>> for Allowed {
    type Rejection = ApiError;

    /// Refuses with a 403, because after a 404 some trainers skip the update and go on.
    async fn from_request_parts(_: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let message = "this route is off; start the server with --allow-updates-from FOLDER";
        let root = server.models.update_root().cloned();
        root.map(Self).ok_or_else(|| ApiError::fixed(StatusCode::FORBIDDEN, message))
    }
}

impl Allowed {
    async fn open(self, path: String) -> Result<CheckedFolder> {
        let task = tokio::task::spawn_blocking(move || self.0.open(&PathBuf::from(path)));
        task.await?
    }
}

async fn update_weights(
    State(server): State<Arc<Server>>,
    allowed: Allowed,
    query: Query,
    mut fields: Received,
) -> Reply {
    let model = fields.model().map(String::from);
    let path = require_text(&mut fields, "weight_dir")?;
    query.finish()?;
    fields.finish()?;
    let folder = allowed.open(path).await?;
    run_to_completion(async move {
        Change::begin(&server.models).await.update_weights(model.as_deref(), folder).await
    })
    .await
}

async fn load_adapter(
    State(server): State<Arc<Server>>,
    allowed: Allowed,
    query: Query,
    mut fields: Received,
) -> Reply {
    let model = fields.model().map(String::from);
    let name = require_text(&mut fields, "lora_name")?;
    if name.len() > MAX_NAME_BYTES {
        return Err(ApiError::invalid(
            "lora_name",
            format!("is longer than {MAX_NAME_BYTES} bytes"),
        ));
    }
    let path = require_text(&mut fields, "lora_path")?;
    let may_replace = fields.take("load_inplace")?.unwrap_or(true);
    // vLLM needs to be told how an adapter's experts are laid out. Here the tensors' shapes show it.
    fields.ignore(&["is_3d_lora_weight"]);
    query.finish()?;
    fields.finish()?;
    let folder = allowed.open(path).await?;
    run_to_completion(async move {
        Change::begin(&server.models)
            .await
            .load_adapter(model.as_deref(), &name, folder, may_replace)
            .await
    })
    .await
}

async fn unload_adapter(
    State(server): State<Arc<Server>>,
    _: Allowed,
    query: Query,
    mut fields: Received,
) -> Reply {
    let name = require_text(&mut fields, "lora_name")?;
    query.finish()?;
    fields.finish()?;
    run_to_completion(
        async move { Change::begin(&server.models).await.unload_adapter(&name).await },
    )
    .await
}

async fn reset_prefix_cache(
    State(server): State<Arc<Server>>,
    _: Allowed,
    mut query: Query,
) -> Reply {
    // In vLLM these extend a reset to the disk, and allow it beside running requests. Here a reset
    // always does both.
    query.flag("reset_external")?;
    query.flag("reset_running_requests")?;
    query.finish()?;
    server.models.reset_prefix_caches().await?;
    Ok(Json(json!({"status": "ok", "success": true})))
}

async fn pause(State(server): State<Arc<Server>>, _: Allowed, mut query: Query) -> Reply {
    let mode_waits = match query.take("mode").as_deref() {
        None | Some("keep") => false,
        Some("wait") => true,
        Some(_) => {
            let complaint = "must be keep or wait; a request that has begun is never aborted";
            return Err(ApiError::invalid("mode", complaint));
        }
    };
    let waits = query.flag("wait_for_inflight_requests")? || mode_waits;
    let clears_cache = query.flag("clear_cache")?;
    query.finish()?;
    let gate = server.models.gate();
    gate.pause();
    let is_paused = if waits { gate.drain().await } else { gate.is_paused() };
    if !is_paused {
        return Err(ApiError::fixed(
            StatusCode::CONFLICT,
            "the server was resumed, or is stopping",
        ));
    }
    if clears_cache {
        server.models.reset_prefix_caches().await?;
    }
    Ok(status("paused"))
}

async fn resume(State(server): State<Arc<Server>>, _: Allowed, query: Query) -> Reply {
    query.finish()?;
    server.models.gate().resume();
    Ok(status("resumed"))
}

async fn is_paused(State(server): State<Arc<Server>>, _: Allowed) -> Json<Value> {
    Json(json!({"is_paused": server.models.gate().is_paused()}))
}

fn require_text(fields: &mut Fields, name: &'static str) -> Result<String> {
    let text = Some(fields.require::<String>(name)?).filter(|text| !text.is_empty());
    text.ok_or_else(|| ApiError::invalid(name, "is empty"))
}

/// Runs `change` as a task of its own, so that a client that hangs up leaves nothing half done.
async fn run_to_completion(change: impl Future<Output = Result<()>> + Send + 'static) -> Reply {
    tokio::spawn(change).await??;
    Ok(status("ok"))
}

fn status(word: &str) -> Json<Value> {
    Json(json!({"status": word}))
}
