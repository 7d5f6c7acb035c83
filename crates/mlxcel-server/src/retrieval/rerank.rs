//! `POST /v1/rerank`, as Cohere, Jina and vLLM have it in common.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use mlxcel::serving::{ModelKind, PairLimits, score_pairs};
use serde::{Deserialize, Serialize};

use super::work::{RetrievalReply, check_count, respond, take_truncation};
use crate::error::Result;
use crate::request::{Fields, Received};
use crate::state::Server;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected each to be a text, or an object with only a `text`")]
enum Given {
    Text(String),
    Object(Document),
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Document {
    text: String,
}

#[derive(Serialize)]
struct Ranking {
    results: Vec<Ranked>,
}

#[derive(Serialize)]
struct Ranked {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

pub(crate) async fn rerank(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let lease = server.models.acquire_of_kind(fields.model(), ModelKind::Reranking).await?;
    let query: String = fields.require("query")?;
    let documents: Vec<Given> = match fields.peek("documents") {
        Some(one) if !one.starts_with('[') => vec![fields.require("documents")?],
        _ => fields.require("documents")?,
    };
    check_count("documents", documents.len())?;
    let top_n = take_limit(&mut fields, "top_n")?.unwrap_or(usize::MAX);
    let limits = PairLimits {
        query: take_limit(&mut fields, "max_tokens_per_query")?,
        document: take_limit(&mut fields, "max_tokens_per_doc")?,
        pair: take_truncation(&mut fields)?,
    };
    fields.accept_only("use_activation", &[true.into()])?;
    let returns_documents = fields.take("return_documents")?.unwrap_or(true);
    let receipt = fields.finish()?;
    let work = move |is_abandoned: &dyn Fn() -> bool| {
        let text = |(Given::Text(text) | Given::Object(Document { text }))| text;
        let documents = Vec::from_iter(documents.into_iter().map(text));
        let scored = score_pairs(lease.model(), &query, &documents, limits, is_abandoned)?;
        let ranked = |index: usize| Ranked {
            index,
            relevance_score: scored.scores[index],
            document: returns_documents.then(|| Document { text: documents[index].clone() }),
        };
        let results = scored.ranking().into_iter().take(top_n).map(ranked).collect();
        Ok(RetrievalReply::new(Ranking { results }, lease.name(), scored.tokens, scored.truncated))
    };
    respond(&server, receipt, work).await
}

/// To vLLM, 0 is no limit.
fn take_limit(fields: &mut Fields, name: &'static str) -> Result<Option<usize>> {
    Ok(fields.take(name)?.filter(|&limit| limit > 0))
}
