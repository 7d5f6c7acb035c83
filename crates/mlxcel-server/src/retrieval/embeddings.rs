//! `POST /v1/embeddings`, as OpenAI defines it.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use mlxcel::serving::{ModelKind, embed_texts, embed_token_ids};
use mlxcel::{EmbedOptions, Embeddings};
use serde::{Deserialize, Serialize};

use super::work::{RetrievalReply, check_count, respond, take_truncation};
use crate::error::Result;
use crate::request::Received;
use crate::state::Server;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, a list of token ids, or a list of either")]
enum EmbeddingInput {
    Text(String),
    Texts(Vec<String>),
    Ids(Vec<u32>),
    IdLists(Vec<Vec<u32>>),
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    /// Base64 of the values as little-endian `f32`.
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct List {
    object: &'static str,
    data: Vec<Item>,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

impl EmbeddingInput {
    fn count(&self) -> usize {
        match self {
            Self::Text(_) | Self::Ids(_) => 1,
            Self::Texts(texts) => texts.len(),
            Self::IdLists(lists) => lists.len(),
        }
    }
}

impl Encoding {
    fn apply(self, vector: Vec<f32>) -> Vector {
        match self {
            Self::Float => Vector::Floats(vector),
            Self::Base64 => {
                let bytes = Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes));
                Vector::Base64(STANDARD.encode(bytes))
            }
        }
    }
}

pub(crate) async fn embed(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let lease = server.models.acquire_of_kind(fields.model(), ModelKind::Embedding).await?;
    let input: EmbeddingInput = fields.require("input")?;
    check_count("input", input.count())?;
    let encoding: Encoding = fields.take("encoding_format")?.unwrap_or_default();
    let mut options = EmbedOptions::default();
    options.dimensions = fields.take("dimensions")?;
    options.prompt_name = fields.take("prompt_name")?;
    options.max_tokens = take_truncation(&mut fields)?;
    fields.accept_only("embed_dtype", &["float32".into()])?;
    fields.accept_only("endianness", &["native".into(), "little".into()])?;
    let receipt = fields.finish()?;
    let work = move |is_abandoned: &dyn Fn() -> bool| {
        let embedder = lease.model();
        let Embeddings { vectors, tokens, truncated, .. } = match input {
            EmbeddingInput::Text(text) => embed_texts(embedder, &[text], &options, is_abandoned),
            EmbeddingInput::Texts(texts) => embed_texts(embedder, &texts, &options, is_abandoned),
            EmbeddingInput::Ids(ids) => embed_token_ids(embedder, &[ids], &options, is_abandoned),
            EmbeddingInput::IdLists(lists) => {
                embed_token_ids(embedder, &lists, &options, is_abandoned)
            }
        }?;
        let item = |(index, vector)| Item {
            object: "embedding",
            index,
            embedding: encoding.apply(vector),
        };
        let data = vectors.into_iter().enumerate().map(item).collect();
        Ok(RetrievalReply::new(List { object: "list", data }, lease.name(), tokens, truncated))
    };
    respond(&server, receipt, work).await
}
