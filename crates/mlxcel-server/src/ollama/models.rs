//! `GET /api/tags` and `/api/ps`, and `POST /api/show`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::State;
use mlxcel::MediaKind;
use mlxcel::serving::{Abilities, LocalModel, ModelKind, Summary};
use serde_json::{Value, json};

use super::lines::timestamp;
use crate::error::Result;
use crate::models::{Entry, Stay};
use crate::request::Received;
use crate::state::Server;

/// Ollama's clients show a time this far off as "forever".
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The server's name for the model that a client calls `name`. To Ollama, `:latest` is implied.
pub(super) fn served_name(server: &Server, name: Option<&str>) -> Option<String> {
    let name = name?;
    let mut spellings = [name.to_owned(), format!("{name}:latest")].into_iter();
    let given = spellings.find(|spelling| server.models.was_given(spelling));
    Some(given.unwrap_or_else(|| name.trim_end_matches(":latest").into()))
}

pub(super) async fn list(State(server): State<Arc<Server>>) -> Result<Json<Value>> {
    let mut models = server.models.list().await?;
    // Apps offer every model of this list for a chat or for vectors.
    models.retain(|listed| {
        matches!(listed.entry.model.kind(), ModelKind::Language | ModelKind::Embedding)
    });
    let models = models.iter().map(|listed| describe(&listed.name, &listed.entry.model));
    Ok(Json(json!({"models": Vec::from_iter(models)})))
}

pub(super) async fn list_loaded(State(server): State<Arc<Server>>) -> Json<Value> {
    let describe = |Stay { entry: Entry { name, model, .. }, time_left, .. }: &Stay| {
        let expiry = SystemTime::now() + time_left.unwrap_or(FOREVER).min(FOREVER);
        let mut described = describe(name, model);
        described["expires_at"] = timestamp(expiry).into();
        described["size"] = model.resident_bytes().into();
        let is_on_gpu = cfg!(target_os = "macos");
        described["size_vram"] = (if is_on_gpu { model.resident_bytes() } else { 0 }).into();
        described["context_length"] = model.context_length().into();
        described
    };
    let stays = server.models.stays();
    let ready = stays.iter().filter(|stay| stay.state == "ready");
    Json(json!({"models": Vec::from_iter(ready.map(describe))}))
}

pub(super) async fn show(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Json<Value>> {
    let older_name: Option<String> = fields.take("name")?;
    let name = fields.model().filter(|name| !name.is_empty()).or(older_name.as_deref());
    let name = served_name(&server, name);
    fields.ignore(&["options", "system", "template", "verbose"]);
    fields.finish()?;
    let entry = server.models.find(name.as_deref()).await?.entry;
    Ok(Json(tokio::task::spawn_blocking(move || describe_fully(&entry)).await??))
}

fn describe(name: &str, model: &LocalModel) -> Value {
    let summary = model.summary();
    json!({
        "name": name, "model": name, "modified_at": timestamp(summary.modified),
        "size": summary.weight_bytes, "digest": summary.digest, "details": details(&summary),
    })
}

fn details(Summary { model_type, parameters, precision, .. }: &Summary) -> Value {
    let parameter_size = match *parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count @ 1e6.. => format!("{:.0}M", count / 1e6),
        count => format!("{:.0}K", count / 1e3),
    };
    json!({
        "parent_model": "", "format": "safetensors", "family": model_type, "families": [model_type],
        "parameter_size": parameter_size, "quantization_level": precision,
    })
}

/// Blocks, since the first call for a model reads its tokenizer.
fn describe_fully(Entry { name, model, settings }: &Entry) -> mlxcel::Result<Value> {
    let generates = model.kind() == ModelKind::Language;
    let abilities = generates.then(|| model.abilities(&settings.chat)).transpose()?;
    let has = |ability: fn(&Abilities) -> bool| abilities.as_ref().is_some_and(ability);
    let capabilities = [
        ("completion", generates),
        // A template that has no place for tools is given one.
        ("tools", has(|abilities| abilities.template.is_some())),
        ("insert", has(|abilities| abilities.fills_gaps)),
        ("vision", model.takes(MediaKind::Image)),
        ("thinking", has(|abilities| abilities.reasons)),
        ("embedding", model.kind() == ModelKind::Embedding),
    ];
    let capabilities = capabilities.into_iter().filter_map(|(name, has)| has.then_some(name));
    let summary = model.summary();
    let family = &summary.model_type;
    let mut info = json!({
        "general.architecture": family, "general.basename": **name,
        "general.parameter_count": summary.parameters,
        format!("{family}.context_length"): model.context_length(),
    });
    if let Some(dimensions) = summary.dimensions {
        info[format!("{family}.embedding_length")] = dimensions.into();
    }
    Ok(json!({
        "license": "", "modelfile": "", "parameters": "",
        "template": abilities.and_then(|abilities| abilities.template).unwrap_or_default(),
        "details": details(&summary), "model_info": info,
        "capabilities": Vec::from_iter(capabilities), "modified_at": timestamp(summary.modified),
    }))
}
