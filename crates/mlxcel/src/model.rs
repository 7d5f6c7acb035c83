//! The handle to a loaded model.

use std::path::Path;
use std::sync::{Arc, mpsc};

use mlxcel_core::Result;

use crate::engine::{Engine, Request};
use crate::{
    Answer, BenchOptions, BenchReport, Canceller, GenerateOptions, Loader, Prompt, Tokenizer,
};

/// A loaded model. Clones share it and work from any thread; their requests take turns.
///
/// The model keeps the cache of its latest answer, so the next turn of a conversation reads only
/// what is new.
#[derive(Clone)]
pub struct Model {
    engine: Arc<Engine>,
    tokenizer: Arc<Tokenizer>,
}

impl Model {
    /// Loads a folder or a Hub id with the default settings. [`Loader`] offers others.
    pub fn load(source: impl AsRef<Path>) -> Result<Self> {
        Loader::new(source).load()
    }

    pub(crate) fn new(engine: Engine, tokenizer: Tokenizer) -> Self {
        Self { engine: Arc::new(engine), tokenizer: Arc::new(tokenizer) }
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Starts an answer to `prompt`.
    pub fn generate(&self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Answer> {
        let ((updates, receiver), canceller) = (mpsc::channel(), Canceller::new());
        let request = Request {
            prompt: self.tokenizer.encode(&prompt.into())?.token_ids,
            options: options.clone(),
            tokenizer: self.tokenizer.clone(),
            canceller: canceller.clone(),
            updates,
        };
        self.engine.submit(move |worker| request.answer(worker))?;
        Ok(Answer::new(receiver, canceller, self.engine.clone()))
    }

    /// Measures prefill and decode speed on random tokens.
    pub fn bench(&self, options: &BenchOptions) -> Result<BenchReport> {
        let options = options.clone();
        self.engine.call(move |worker| crate::bench::run(worker, &options))
    }
}
