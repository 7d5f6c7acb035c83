//! What a model is for, and the words for one that is asked for something else.

use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_models::retrieval::Purpose;

/// What a checkpoint is for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ModelKind {
    /// It generates text.
    Language,
    /// It turns a text into a vector.
    Embedding,
    /// It scores a query and a document.
    Reranking,
}

impl ModelKind {
    pub(crate) fn of(purpose: Option<Purpose>) -> Self {
        match purpose {
            None => Self::Language,
            Some(Purpose::Embedding) => Self::Embedding,
            Some(Purpose::Reranking) => Self::Reranking,
        }
    }

    /// As `inspect` and the server's list of models say it.
    pub fn purpose(self) -> &'static str {
        match self {
            Self::Language => "generation",
            Self::Embedding => "embedding",
            Self::Reranking => "reranking",
        }
    }

    /// Such as "an embedding model".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Language => "a language model",
            Self::Embedding => "an embedding model",
            Self::Reranking => "a reranker",
        }
    }

    /// Refuses a model of this kind where another is `wanted`.
    pub(crate) fn require(self, wanted: Self) -> Result<()> {
        let lack = match (wanted, self) {
            _ if wanted == self => return Ok(()),
            (Self::Language, _) => "which generates no text",
            (Self::Embedding, Self::Language) => "with no Pooling module in a modules.json",
            (Self::Embedding, _) => "which scores pairs of texts",
            (Self::Reranking, _) => "not a cross-encoder",
        };
        let (command, method) = match self {
            Self::Language => ("`mlxcel generate` or `mlxcel chat`", "load"),
            Self::Embedding => ("`mlxcel embed`", "load_embedder"),
            Self::Reranking => ("`mlxcel rerank`", "load_reranker"),
        };
        let message = format!(
            "this is {}, {lack}; use {command}, or in the library `Loader::{method}`",
            self.describe()
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}
