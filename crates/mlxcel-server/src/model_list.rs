//! `GET /v1/models` and `/v1/models/{id}`, in one shape that OpenAI's and Anthropic's clients both read.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use chrono::{DateTime, SecondsFormat};
use mlxcel::MediaKind;
use mlxcel::serving::{LocalModel, ModelKind};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::models::ModelInfo;
use crate::request::Query;
use crate::state::Server;

/// Paging follows Anthropic's API. Without a `limit`, the list is whole, as OpenAI's clients expect.
pub(crate) async fn list(
    State(server): State<Arc<Server>>,
    mut query: Query,
) -> Result<Json<Value>> {
    let mut models = server.models.list().await?;
    let limit = query.take("limit").map(|limit| limit.parse().map(NonZeroUsize::get)).transpose();
    let limit = limit.map_err(|_| ApiError::invalid("limit", "must be a number from 1 up"))?;
    let mut index_of = |name| {
        let index = |id: String| models.iter().position(|model| *model.name == *id);
        let found = query.take(name).map(index);
        found
            .map(|found| found.ok_or_else(|| ApiError::invalid(name, "names no model")))
            .transpose()
    };
    let after = index_of("after_id")?;
    let before = index_of("before_id")?;
    models.truncate(before.unwrap_or(models.len()));
    models.drain(..after.map_or(0, |after| after + 1).min(models.len()));
    let stages = query.take_all("lifecycle");
    if !stages.is_empty() && !stages.iter().any(|stages| stages.contains("active")) {
        models.clear();
    }
    let others = models.len().saturating_sub(limit.unwrap_or(usize::MAX));
    if before.is_some() && after.is_none() {
        models.drain(..others);
    } else {
        models.truncate(models.len() - others);
    }
    let data = describe_all(&server, models).await?;
    Ok(Json(json!({
        "object": "list", "has_more": others > 0, "first_id": data.first().map(|model| &model["id"]),
        "last_id": data.last().map(|model| &model["id"]), "data": data,
    })))
}

pub(crate) async fn retrieve(
    State(server): State<Arc<Server>>,
    id: std::result::Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    // An id that is not UTF-8 is one more name that no model has.
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let model = server.models.find(Some(&id)).await?;
    Ok(Json(describe_all(&server, vec![model]).await?.remove(0)))
}

/// Runs off the async threads, since the first description of a vision model reads its files' headers.
async fn describe_all(server: &Server, models: Vec<ModelInfo>) -> Result<Vec<Value>> {
    let started = server.started;
    let work = move || models.iter().map(|model| describe(model, started)).collect();
    Ok(tokio::task::spawn_blocking(work).await?)
}

fn describe(listed: &ModelInfo, created: u64) -> Value {
    let ModelInfo { name, entry, is_loaded } = listed;
    let model = &entry.model;
    let parent = (*name != entry.name).then_some(&*entry.name);
    let context = model.context_length();
    let generates = model.kind() == ModelKind::Language;
    let created_at = DateTime::from_timestamp(created as i64, 0).unwrap_or_default();
    json!({
        "id": **name, "object": "model", "created": created, "owned_by": "mlxcel",
        "purpose": model.kind().purpose(), "context_length": context, "loaded": is_loaded,
        "max_model_len": context, "parent": parent,
        "type": "model", "display_name": **name, "lifecycle": "active",
        "created_at": created_at.to_rfc3339_opts(SecondsFormat::Secs, true),
        "max_input_tokens": context, "max_tokens": generates.then_some(context),
        "capabilities": capabilities(model),
    })
}

/// Anthropic's clients require every member. Any language model takes the parameters for thinking,
/// though only its template decides what comes of them.
fn capabilities(model: &LocalModel) -> Value {
    let generates = model.kind() == ModelKind::Language;
    let input = |kind| json!({"supported": model.takes(kind)});
    let no = json!({"supported": false});
    let taken = json!({"supported": generates});
    json!({
        "image_input": input(MediaKind::Image), "audio_input": input(MediaKind::Audio),
        "video_input": input(MediaKind::Video), "structured_outputs": taken,
        "effort": {"supported": generates, "low": taken, "medium": taken, "high": taken, "max": taken},
        "thinking": {"supported": generates, "types":
            {"adaptive": taken, "between_tools": taken, "disabled": taken, "enabled": taken}},
        "async_tools": no, "batch": no, "citations": no, "code_execution": no,
        "context_management": no, "pdf_input": no,
        "server_tools": {"supported": false, "code_execution": no, "web_search": no},
    })
}
