//! The models of every kind that a server can be given.

use std::path::Path;
use std::sync::Arc;

use mlxcel_core::{ErrorKind, Result};

use super::{LocalModel, SharedLoader};
use crate::GenerateOptions;
use crate::engine::{Claim, RetrievalConfig, RetrievalSize};
use crate::model::{ModelKind, Retriever};
use crate::request::read_passage_tokenizer;

/// A model that is measured and wholly on this disk.
#[derive(Clone)]
pub enum Servable {
    /// It generates.
    Language(Arc<LocalModel>),
    /// It embeds or reranks.
    Retrieval(Arc<LocalRetriever>),
}

/// An embedder or a reranker that loading downloads nothing of.
pub struct LocalRetriever {
    shared: SharedLoader,
    config: RetrievalConfig,
}

impl SharedLoader {
    /// Downloads what the cache lacks of a model of any kind, unless it could not load even alone.
    /// The settings of generation apply to language models only.
    pub fn fetch_any(&self, source: &Path) -> Result<Servable> {
        let refusal = match self.fetch(source) {
            Err(error) if error.kind() == ErrorKind::Unsupported => error,
            outcome => return outcome.map(|model| Servable::Language(model.into())),
        };
        let source = self.loader.locate(source)?;
        if self.loader.kind_in(&source)? == ModelKind::Language {
            return Err(refusal);
        }
        let config = self.loader.fetch_retriever(source, self.ledger.memory)?;
        Ok(Servable::Retrieval(LocalRetriever { shared: self.clone(), config }.into()))
    }

    /// Whether these models can be loaded at once, each sure of a cache for so many tokens.
    pub fn has_room(&self, models: &[(&Servable, usize)]) -> bool {
        self.ledger
            .has_room(&Vec::from_iter(models.iter().map(|(model, tokens)| model.need(*tokens))))
    }
}

impl Servable {
    /// What it is for.
    pub fn kind(&self) -> ModelKind {
        match self {
            Self::Language(_) => ModelKind::Language,
            Self::Retrieval(model) => ModelKind::of(Some(model.config.recipe.purpose)),
        }
    }

    /// The most tokens that a sequence or a text can have.
    pub fn context_length(&self) -> usize {
        match self {
            Self::Language(model) => model.context_length(),
            Self::Retrieval(model) => model.config.recipe.max_tokens,
        }
    }

    /// Whether it reads images. This may block.
    pub fn takes_images(&self) -> bool {
        matches!(self, Self::Language(model) if model.takes_images())
    }

    /// Finds what is wrong with the files, or with `options` for a language model. Reads no weights.
    pub fn check(&self, options: &GenerateOptions) -> Result<()> {
        match self {
            Self::Language(model) => model.check(options),
            Self::Retrieval(model) => {
                read_passage_tokenizer(&model.config.recipe)?;
                RetrievalSize::verify(&model.config.recipe, &model.config.settings).map(drop)
            }
        }
    }

    fn need(&self, tokens: usize) -> (Claim, u64) {
        match self {
            Self::Language(model) => {
                (model.claim, model.layout().cache_bytes(tokens.min(model.context_length())))
            }
            Self::Retrieval(model) => (model.config.claim, 0),
        }
    }
}

impl LocalRetriever {
    /// Loads it beside the others, whether or not there is room. This blocks.
    pub fn load(&self) -> Result<Retriever> {
        Retriever::load(self.config.clone(), &self.shared.ledger)
    }
}
