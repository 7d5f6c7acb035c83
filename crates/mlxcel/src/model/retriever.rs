//! What an embedder and a reranker have in common.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use mlxcel_base::retrieval::MODULES_FILE;
use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_models::retrieval::{Purpose, Recipe, Text};
use mlxcel_text::tokenizer::{Passage, PassageTokenizer};

use crate::engine::{Engine, Pass, RetrievalWorker, default_pass_tokens, plan_passes};
use crate::load::{Fetched, RetrievalSpec, read_passage_tokenizer};
use crate::threads::stopped;

/// A caller queues only this many passes at a time, so a short request never waits for all of a long
/// one.
const QUEUED_PASSES: usize = 2;

/// A loaded embedding model or cross-encoder.
pub(crate) struct Retriever {
    pub engine: Engine<RetrievalWorker>,
    pub(super) recipe: Recipe,
    pub(super) dimensions: usize,
    pub(super) tokenizer: PassageTokenizer,
    pass_tokens: usize,
}

/// The model's output for some passages.
pub(super) struct Outputs {
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
    pub truncated: Vec<usize>,
}

impl Retriever {
    pub fn start(fetched: &Fetched<RetrievalSpec>) -> Result<Arc<Self>> {
        let RetrievalSpec { recipe, settings, dimensions, .. } = &fetched.spec;
        let pass_tokens =
            fetched.options.pass_tokens.map_or(default_pass_tokens(settings.kernels), Into::into);
        let (engine, tokenizer) = Engine::start(
            fetched,
            move |fetched, account, _| RetrievalWorker::load(fetched.spec, pass_tokens, account),
            || read_passage_tokenizer(recipe),
        )?;
        let tokenizer = tokenizer?;
        // Refuses a context length that leaves no room beside the special tokens.
        tokenizer.limit(None, recipe.purpose == Purpose::Reranking)?;
        if let Some(vector) = recipe.describe_default()
            && !recipe.folder.join(MODULES_FILE).exists()
        {
            tracing::warn!(
                "{} has no {MODULES_FILE}, so an embedding is {vector}",
                recipe.folder.display()
            );
        }
        let (recipe, dimensions) = (recipe.clone(), *dimensions);
        Ok(Arc::new(Self { engine, recipe, dimensions, tokenizer, pass_tokens }))
    }

    /// The text of the prompt called `name`, or else of the model's default one.
    pub(super) fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let Recipe { prompts, default_prompt_name, .. } = &self.recipe;
        let Some(name) = name.or(default_prompt_name.as_deref()) else {
            return Ok("");
        };
        prompts.get(name).map(String::as_str).ok_or_else(|| {
            let known = Vec::from_iter(prompts.keys().map(String::as_str)).join(", ");
            Error::input(format!("the model has no prompt called `{name}`; it has {known}"))
        })
    }

    /// Tokenizes and runs `passages`. Gives up between two passes if the request `is_abandoned`.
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
        let tokens = texts.iter().map(Text::token_count).sum();
        let vectors = self.run_passes(texts, &check)?;
        if !vectors.iter().flatten().all(|value| value.is_finite()) {
            let message = "the model's output is not finite: its weights are damaged, or it \
                           overflows this type of activations; try --dtype f32";
            return Err(Error::new(ErrorKind::Backend, message));
        }
        Ok(Outputs { vectors, tokens, truncated })
    }

    /// The vector of each text, in order. An error of `check` ends the work between two passes.
    fn run_passes(
        &self,
        mut texts: Vec<Text>,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<Vec<f32>>> {
        let lengths = Vec::from_iter(texts.iter().map(|text| text.ids.len()));
        let mut passes = plan_passes(&lengths, self.pass_tokens).into_iter();
        let mut vectors = vec![Vec::new(); texts.len()];
        let mut queued = VecDeque::new();
        loop {
            for members in passes.by_ref().take(QUEUED_PASSES - queued.len()) {
                check()?;
                let (reply, outcome) = flume::bounded(1);
                let texts = members.iter().map(|&text| mem::take(&mut texts[text])).collect();
                self.engine.send(|worker| match worker {
                    Ok(worker) => worker.accept(Pass { texts, reply }),
                    Err(error) => _ = reply.send(Err(error)),
                })?;
                queued.push_back((members, outcome));
            }
            let Some((members, outcome)) = queued.pop_front() else {
                return Ok(vectors);
            };
            for (text, vector) in members.into_iter().zip(outcome.recv().map_err(|_| stopped())??) {
                vectors[text] = vector;
            }
        }
    }
}
