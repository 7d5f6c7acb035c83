//! What a model is for, and the error for one that is asked to do something else.

use std::path::Path;

use mlxcel_base::speech::is_whisper;
use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_models::retrieval::Purpose;

use super::checkpoint::Checkpoint;
use super::options::LoadOptions;

/// What a checkpoint is for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ModelKind {
    /// A model that generates text.
    Language,
    /// A model that turns a text into a vector.
    Embedding,
    /// A cross-encoder, which scores a document for a query.
    Reranking,
    /// A model that transcribes speech.
    Speech,
}

impl ModelKind {
    /// The kind that a checkpoint is loaded as. One that could be of any is of the `wanted` kind, or else
    /// of the one that its name suggests. A family that the application has registered generates text,
    /// whatever its config says.
    pub(crate) fn of(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        wanted: Option<Self>,
    ) -> Result<Self> {
        if is_whisper(&checkpoint.config) {
            return Ok(Self::Speech);
        }
        if options.families.contains_key(&checkpoint.config.model_type()?) {
            return Ok(Self::Language);
        }
        let marked = Self::from_purpose(Purpose::of(&checkpoint.folder, &checkpoint.config)?);
        if !Purpose::may_be_unmarked(&checkpoint.config) {
            return Ok(marked);
        }
        Ok(match (marked, wanted) {
            (Self::Language, None) => Self::suggested_by(&options.source),
            // A reranker that is asked for "yes" or "no" is still a language model.
            (Self::Language, Some(wanted)) | (Self::Reranking, Some(wanted @ Self::Language)) => {
                wanted
            }
            _ => marked,
        })
    }

    fn suggested_by(source: &Path) -> Self {
        let name = source.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let kinds = [("reranker", Self::Reranking), ("embedding", Self::Embedding)];
        kinds
            .into_iter()
            .find(|(word, _)| name.contains(word))
            .map_or(Self::Language, |(_, kind)| kind)
    }

    pub(crate) fn as_purpose(self) -> Option<Purpose> {
        match self {
            Self::Language | Self::Speech => None,
            Self::Embedding => Some(Purpose::Embedding),
            Self::Reranking => Some(Purpose::Reranking),
        }
    }

    pub(crate) fn from_purpose(purpose: Option<Purpose>) -> Self {
        match purpose {
            None => Self::Language,
            Some(Purpose::Embedding) => Self::Embedding,
            Some(Purpose::Reranking) => Self::Reranking,
        }
    }

    /// The word for this kind in `inspect` and in the server's list of models.
    pub fn purpose(self) -> &'static str {
        match self {
            Self::Language => "generation",
            Self::Embedding => "embedding",
            Self::Reranking => "reranking",
            Self::Speech => "transcription",
        }
    }

    /// This kind in a sentence, such as "an embedding model".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Language => "a language model",
            Self::Embedding => "an embedding model",
            Self::Reranking => "a reranker",
            Self::Speech => "a speech model",
        }
    }

    /// Refuses a model of this kind where another is `wanted`.
    pub(crate) fn require(self, wanted: Self) -> Result<()> {
        let lack = match (wanted, self) {
            _ if wanted == self => return Ok(()),
            (_, Self::Speech) => "which only transcribes",
            (Self::Speech, _) => "not Whisper",
            (Self::Language, _) => "which generates no text",
            (Self::Embedding, Self::Language) => "with no Pooling module in a modules.json",
            (Self::Embedding, _) => "which scores pairs of texts",
            (Self::Reranking, _) => "not a cross-encoder",
        };
        let (command, method) = match self {
            Self::Language => ("`mlxcel generate` or `mlxcel chat`", "load"),
            Self::Embedding => ("`mlxcel embed`", "load_embedder"),
            Self::Reranking => ("`mlxcel rerank`", "load_reranker"),
            Self::Speech => ("`mlxcel transcribe`", "load_transcriber"),
        };
        let message = format!(
            "this is {}, {lack}; use {command}, or in the library `Loader::{method}`",
            self.describe()
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}
