//! What a program holds: a loader, the model that it loads, and that model's answers.

mod adapters;
mod answer;
mod batch;
mod digest;
mod generation_config;
mod handle;
mod inspect;
mod kind;
mod loader;
mod retrieval;
mod serving;
mod source;
mod truncation;
mod unload;

pub use answer::{Answer, AnswerStream};
pub use batch::BatchRequest;
pub use digest::ModelDigest;
pub use handle::Model;
pub use inspect::Inspection;
pub use kind::ModelKind;
pub use loader::Loader;
pub use loader::shared::servable::{LocalRetriever, Servable};
pub use loader::shared::{LocalModel, SharedLoader};
pub use retrieval::{EmbedOptions, Embedder, Embeddings, PairLimits, Reranker, Retriever, Scores};
pub use serving::PreparedPrompt;
pub use truncation::drop_oldest_turns;
