//! Runs a request on a retrieval model, within the limits that all requests share.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::error::{ApiError, Result};
use crate::request::{Fields, Receipt, take_count};
use crate::stamps::random_id;
use crate::state::Server;

/// The most texts in a request, as at OpenAI.
const MAX_TEXTS: usize = 2048;

/// A reply, and what the log and the metrics say of it.
pub(crate) struct Outcome<T> {
    pub reply: T,
    pub tokens: usize,
    /// How many texts were cut.
    pub cuts: usize,
}

/// A reply that holds `results`.
#[derive(Serialize)]
pub(super) struct RetrievalReply<T> {
    id: String,
    #[serde(flatten)]
    results: T,
    model: String,
    usage: Usage,
    /// The indices of the texts that were cut.
    truncated: Vec<usize>,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl<T> RetrievalReply<T> {
    pub fn new(results: T, model: &str, tokens: usize, truncated: Vec<usize>) -> Outcome<Self> {
        let usage = Usage { prompt_tokens: tokens, total_tokens: tokens };
        let cuts = truncated.len();
        let reply = Self { id: random_id(24), results, model: model.into(), usage, truncated };
        Outcome { reply, tokens, cuts }
    }
}

/// Takes vLLM's parameters for both routes, and returns the most tokens that a text may keep.
pub(super) fn take_truncation(fields: &mut Fields) -> Result<Option<usize>> {
    fields.accept_only("truncation_side", &[json!("right")])?;
    fields.accept_only("add_special_tokens", &[json!(true)])?;
    fields.ignore(&["cache_salt", "request_id"]);
    Ok(take_count(fields, &["truncate_prompt_tokens"])?.flatten())
}

pub(crate) fn check_count(param: &str, texts: usize) -> Result<()> {
    match texts {
        0 => Err(ApiError::invalid(param, "is empty")),
        1..=MAX_TEXTS => Ok(()),
        _ => {
            Err(ApiError::invalid(param, format!("has {texts} texts, but the most is {MAX_TEXTS}")))
        }
    }
}

/// Does `work` off the async threads. Its argument tells it whether the client has hung up.
pub(crate) async fn respond<T: Serialize>(
    server: &Server,
    receipt: Receipt,
    work: impl FnOnce(&dyn Fn() -> bool) -> mlxcel::Result<Outcome<T>> + Send + 'static,
) -> Result<Response> {
    let Receipt { body_share, log_line } = receipt;
    let permit = server.sequence_permits.clone().try_acquire_owned();
    let permit = permit.map_err(|_| ApiError::busy("the queue is full"))?;
    let turn = server.retrievers.clone().acquire_owned().await;
    // A client that hangs up drops this future, but not the thread.
    let hung_up = CancellationToken::new();
    let _on_hang_up = hung_up.clone().drop_guard();
    let failed = |error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error);
    let task = tokio::task::spawn_blocking(move || -> Result<_> {
        let _held = (body_share, permit, turn);
        let Outcome { reply, tokens, cuts } = work(&|| hung_up.is_cancelled())?;
        let body = serde_json::to_vec(&reply).map_err(failed)?;
        Ok((body, tokens, cuts))
    });
    let (body, tokens, cuts) = task.await??;
    server.metrics.prompt_tokens.inc_by(tokens as u64);
    if let Some(line) = log_line {
        line.set_outcome(format!("{tokens} tokens, {cuts} cut"));
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}
