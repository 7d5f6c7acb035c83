//! The thread that owns a retrieval model. It keeps no state between passes.

mod network;
mod passes;
mod worker;

pub(crate) use network::RetrievalSize;
pub(crate) use passes::default_pass_tokens;
pub(crate) use worker::{RetrievalConfig, RetrievalEngine};
