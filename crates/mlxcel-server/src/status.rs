//! `GET /status`: what is loaded and how much it has done, for `mlxcel ps` and the chat page.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::models::Stay;
use crate::state::Server;

pub(crate) async fn status(State(server): State<Arc<Server>>) -> Json<Value> {
    let (metrics, stats) = (&server.metrics, server.models.stats());
    Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "memory": {"used_bytes": stats.memory_bytes, "budget_bytes": stats.budget_bytes},
        "totals": {
            "prompt_tokens": metrics.prompt_tokens.get(),
            "cached_tokens": metrics.cached_tokens.get(),
            "generated_tokens": metrics.generated_tokens.get(),
        },
        "models": Vec::from_iter(server.models.stays().iter().map(describe)),
    }))
}

fn describe(stay: &Stay) -> Value {
    let Stay { entry, engine, .. } = stay;
    json!({
        "id": *entry.name, "state": stay.state, "purpose": entry.model.kind().purpose(),
        "weights_bytes": entry.model.resident_bytes(),
        "context_length": entry.model.context_length(), "requests": stay.requests,
        "running": engine.running, "waiting": engine.waiting,
        "prefix_cache_bytes": engine.prefix_cache_bytes, "adapters": stay.adapters,
        "pinned": stay.is_pinned, "unloads_in_seconds": stay.time_left.map(|left| left.as_secs_f64()),
    })
}
