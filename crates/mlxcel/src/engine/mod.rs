//! The thread that owns a model, since MLX evaluates an array only on the thread that made it.
//!
//! [`Engine`] starts the thread, carries calls to it, publishes its status and ends it. What runs
//! there is a [`Worker`](handle::Worker): [`LanguageWorker`] drives core's scheduler (continuous
//! batching), [`RetrievalWorker`] runs the passes of an embedder or a reranker, and
//! [`SpeechWorker`] encodes windows of sound for that same scheduler to decode.

mod adapters;
mod expert_loan;
mod handle;
mod language;
mod passes;
mod retrieval;
mod speech;
mod window;

pub(crate) use handle::Engine;
pub use handle::Status;
pub(crate) use language::LanguageWorker;
pub(crate) use passes::{default_pass_tokens, plan_passes};
pub(crate) use retrieval::{Pass, RetrievalWorker};
pub(crate) use speech::SpeechWorker;
pub(crate) use window::{Window, WindowSettings};
