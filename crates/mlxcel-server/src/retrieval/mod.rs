//! Embeddings and reranking.

mod embeddings;
mod rerank;
mod work;

pub(crate) use embeddings::embed;
pub(crate) use rerank::rerank;
pub(crate) use work::{Outcome, check_count, respond};
