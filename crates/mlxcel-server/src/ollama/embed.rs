//! `POST /api/embed`, and the older `/api/embeddings`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use mlxcel::serving::{ModelKind, embed_texts};
use mlxcel::{EmbedOptions, Embedder, Embeddings, Error, ErrorKind};
use serde::{Deserialize, Serialize};

use super::keep_alive::KeepAlive;
use super::lines::{Clock, Times};
use super::models::served_name;
use crate::error::Result;
use crate::models::Lease;
use crate::request::Received;
use crate::retrieval::{Outcome, check_count, respond};
use crate::state::Server;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text or a list of texts")]
enum Input {
    Text(String),
    Texts(Vec<String>),
}

#[derive(Serialize)]
struct Vectors {
    model: String,
    embeddings: Vec<Vec<f32>>,
    #[serde(flatten)]
    times: Times,
    prompt_eval_count: usize,
}

#[derive(Serialize)]
struct Vector {
    embedding: Vec<f32>,
}

pub(super) async fn embed(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let texts = match fields.take("input")? {
        Some(Input::Text(text)) if !text.is_empty() => vec![text],
        Some(Input::Texts(texts)) => texts,
        _ => Vec::new(),
    };
    run(&server, fields, texts, |mut vectors| {
        // On this route Ollama promises a length of 1, whatever the model gives.
        for vector in &mut vectors.embeddings {
            let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
            if (length - 1.0).abs() > 1e-4 && length > 0.0 {
                vector.iter_mut().for_each(|value| *value /= length);
            }
        }
        vectors
    })
    .await
}

pub(super) async fn embed_one(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let text = fields.take("prompt")?.filter(|text: &String| !text.is_empty());
    let shape = |mut all: Vectors| Vector { embedding: all.embeddings.pop().unwrap_or_default() };
    run(&server, fields, Vec::from_iter(text), shape).await
}

async fn run<T: Serialize + 'static>(
    server: &Server,
    mut fields: Received,
    texts: Vec<String>,
    shape: fn(Vectors) -> T,
) -> Result<Response> {
    let clock = Clock::start();
    let name = served_name(server, fields.model());
    let keep_alive = KeepAlive::take(&mut fields)?;
    let may_truncate = fields.take("truncate")?.unwrap_or(true);
    let mut options = EmbedOptions::default();
    options.dimensions = fields.take("dimensions")?.filter(|&dimensions| dimensions > 0);
    options.prompt_name = fields.take("prompt_name")?;
    // No option of Ollama's has a bearing on a vector.
    fields.ignore(&["options"]);
    let receipt = fields.finish()?;
    if texts.is_empty() {
        let (model, _) = keep_alive.load_or_unload(server, name.as_deref()).await?;
        let times = clock.loaded().times();
        let nothing = Vectors { model, embeddings: Vec::new(), times, prompt_eval_count: 0 };
        return Ok(Json(shape(nothing)).into_response());
    }
    check_count("input", texts.len())?;
    let lease: Lease<Embedder> =
        server.models.acquire_of_kind(name.as_deref(), ModelKind::Embedding).await?;
    let clock = clock.loaded();
    keep_alive.apply(&lease);
    let work = move |is_abandoned: &dyn Fn() -> bool| {
        let Embeddings { vectors, tokens, truncated, .. } =
            embed_texts(lease.model(), &texts, &options, is_abandoned)?;
        if let Some(index) = truncated.first().filter(|_| !may_truncate) {
            let most = lease.model().max_tokens();
            let message = format!(
                "input {index} exceeds the context length of {most} tokens, and `truncate` is false"
            );
            return Err(Error::new(ErrorKind::ContextExceeded, message));
        }
        let (model, times) = (lease.name().into(), clock.times());
        let reply = shape(Vectors { model, embeddings: vectors, times, prompt_eval_count: tokens });
        Ok(Outcome { reply, tokens, cuts: truncated.len() })
    };
    respond(server, receipt, work).await
}
