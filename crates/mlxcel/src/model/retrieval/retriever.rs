//! What an embedder and a reranker have in common.

use std::sync::Arc;

use mlxcel_base::retrieval::MODULES_FILE;
use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_models::retrieval::{Purpose, Recipe};
use mlxcel_text::tokenizer::{Passage, PassageTokenizer};

use crate::engine::{Ledger, RetrievalConfig, RetrievalEngine};
use crate::model::unload::drop_last;
use crate::request::read_passage_tokenizer;

/// A loaded retrieval model of either purpose.
#[derive(Clone)]
pub struct Retriever {
    pub(super) parts: Arc<Parts>,
}

pub(super) struct Parts {
    pub recipe: Recipe,
    pub dimensions: usize,
    pub tokenizer: PassageTokenizer,
    engine: RetrievalEngine,
}

/// The model's output for some passages.
pub(super) struct Outputs {
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
    pub truncated: Vec<usize>,
}

impl Retriever {
    pub(crate) fn load(config: RetrievalConfig, ledger: &Arc<Ledger>) -> Result<Self> {
        let recipe = config.recipe.clone();
        let dimensions = config.size.dimensions;
        let (engine, tokenizer) =
            RetrievalEngine::start(config, ledger, || read_passage_tokenizer(&recipe))?;
        tokenizer.limit(None, recipe.purpose == Purpose::Reranking)?;
        if recipe.purpose == Purpose::Embedding && !recipe.folder.join(MODULES_FILE).exists() {
            tracing::warn!(
                "{} has no {MODULES_FILE}, so an embedding is the mean over the tokens, not normalised",
                recipe.folder.display()
            );
        }
        Ok(Self { parts: Arc::new(Parts { recipe, dimensions, tokenizer, engine }) })
    }

    /// Waits until every clone is gone, so that the memory is free on return.
    pub fn unload(self) {
        drop_last(self, |model| &model.parts);
    }

    /// The text of the prompt called `name`, or else of the model's default one.
    pub(super) fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let Recipe { prompts, default_prompt_name, .. } = &self.parts.recipe;
        let Some(name) = name.or(default_prompt_name.as_deref()) else {
            return Ok("");
        };
        prompts.get(name).map(String::as_str).ok_or_else(|| {
            let known = Vec::from_iter(prompts.keys().map(String::as_str)).join(", ");
            Error::input(format!("the model has no prompt called `{name}`; it has {known}"))
        })
    }

    pub(super) fn run(
        &self,
        passages: impl Iterator<Item = Result<Passage>>,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<Outputs> {
        let check =
            || if is_abandoned() { Err(Error::input("the request was abandoned")) } else { Ok(()) };
        let mut texts = Vec::new();
        let mut truncated = Vec::new();
        for (index, passage) in passages.enumerate() {
            check()?;
            let at_index =
                |error: Error| Error::new(error.kind(), format!("text {index}: {error}"));
            let Passage { text, is_cut } = passage.map_err(at_index)?;
            truncated.extend(is_cut.then_some(index));
            texts.push(text);
        }
        let tokens = texts.iter().map(|text| text.ids.len()).sum();
        let vectors = self.parts.engine.run(texts, &check)?;
        if !vectors.iter().flatten().all(|value| value.is_finite()) {
            let message = "the model's output is not finite: its weights are damaged, or it \
                           overflows this type of activations; try --dtype f32";
            return Err(Error::new(ErrorKind::Backend, message));
        }
        Ok(Outputs { vectors, tokens, truncated })
    }
}
