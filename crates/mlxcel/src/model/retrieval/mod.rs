//! Loaded models that embed texts, or score documents for a query.

mod embedder;
mod reranker;
mod retriever;

pub use embedder::{EmbedOptions, Embedder, Embeddings};
pub use reranker::{PairLimits, Reranker, Scores};
pub use retriever::Retriever;
