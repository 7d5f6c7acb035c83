//! A model of any kind, in memory.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::engine::Status;
use crate::memory::trim_heap;
use crate::{Embedder, Model, Reranker, Transcriber};

const POLL: Duration = Duration::from_millis(2);

/// A model of any kind, in memory. Clones share it.
#[derive(Clone)]
pub enum LoadedModel {
    /// A model that generates text.
    Language(Model),
    /// A model that turns texts into vectors.
    Embedding(Embedder),
    /// A cross-encoder, which scores documents for a query.
    Reranking(Reranker),
    /// A model that transcribes speech.
    Speech(Transcriber),
}

impl LoadedModel {
    /// What its engine is doing, or `None` if the engine has stopped after a failure.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Language(model) => model.engine.status().ok(),
            Self::Speech(model) => model.engine.status().ok(),
            Self::Embedding(Embedder { model }) | Self::Reranking(Reranker { model }) => {
                model.engine.status().ok()
            }
        }
    }

    /// Waits until every other clone and every answer is gone, and then drops the model. So it is
    /// this thread that waits for the engine to end, and the memory is free on return.
    pub fn unload(self) {
        while self.handles() > 1 {
            thread::sleep(POLL);
        }
        drop(self);
        trim_heap();
    }

    fn handles(&self) -> usize {
        match self {
            Self::Language(model) => Arc::strong_count(&model.engine),
            Self::Speech(model) => Arc::strong_count(&model.engine),
            Self::Embedding(Embedder { model }) | Self::Reranking(Reranker { model }) => {
                Arc::strong_count(model)
            }
        }
    }
}
