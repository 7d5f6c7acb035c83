//! What an application holds: a loader, the models that it loads, and their answers.

mod answer;
mod batch;
mod embedder;
mod inspect;
mod language;
mod loader;
mod prepared;
mod reranker;
mod retriever;
#[cfg(test)]
mod tests;
mod transcriber;
mod transcription;

pub use answer::{Answer, AnswerStream};
pub use batch::BatchRequest;
pub use embedder::{EmbedOptions, Embedder, Embeddings, embed_texts, embed_token_ids};
pub use inspect::Inspection;
pub use language::Model;
pub use loader::Loader;
pub use prepared::PreparedRequest;
pub use reranker::{PairLimits, Reranker, Scores, score_pairs};
pub(crate) use retriever::Retriever;
pub use transcriber::{TranscribeOptions, Transcriber, start_transcription};
pub use transcription::Transcription;
