//! The thread that owns a model. MLX arrays cannot be evaluated on any other.

mod adapters;
mod allocator;
mod budget;
mod canceller;
mod disk_cache;
mod disk_key;
mod file_digest;
mod handle;
mod heap;
mod hosts;
pub(crate) mod machine;
mod network;
mod retrieval;
mod revision;
mod session;
mod submission;
mod threads;
mod worker;

pub(crate) use allocator::Residency;
pub(crate) use budget::{CacheClaim, Claim, Ledger, cache_pool};
pub use canceller::Canceller;
pub(crate) use disk_cache::DiskSettings;
pub(crate) use file_digest::file_digest;
pub(crate) use handle::{Engine, no_adapters_over_hosts};
pub(crate) use heap::trim_heap;
pub(crate) use hosts::{Description, Hosts, Ring};
pub(crate) use network::{Checkpoint, Family, Measurement, Settings};
pub(crate) use retrieval::{RetrievalConfig, RetrievalEngine, RetrievalSize, default_pass_tokens};
pub(crate) use revision::revision;
pub(crate) use session::rate;
pub(crate) use submission::Submission;
pub(crate) use threads::{run, spawn, stopped};
pub(crate) use worker::EngineConfig;
pub use worker::Status;
