//! From a model's name to a network in memory, for every kind of model.
//!
//! Every model has the same life cycle:
//!
//! | Step | Where |
//! |---|---|
//! | Find its folder or its Hub repository | [`Sources`] |
//! | Measure it from its config, choose what stays on the disk, and refuse it if it cannot fit | [`ModelSpec::measure`], [`claim`] |
//! | Download the rest | [`fetch`] |
//! | Enter its claim in the ledger, and start its thread | `engine::Engine::start` |
//! | Load the weights on that thread | [`Resident::load`] |
//! | Run requests, report status and unload | `engine::Engine` |
//!
//! A kind of model supplies a [`ModelSpec`] and an `engine::Worker`. There are three kinds:
//! [`LanguageSpec`], [`RetrievalSpec`] and [`SpeechSpec`].

mod checkpoint;
mod disk_cache;
mod file_digest;
mod kind;
mod language;
mod network;
mod options;
mod retrieval;
mod revision;
mod source;
mod spec;
mod speech;
pub(crate) mod split;
mod streaming;
mod tokenizers;

pub(crate) use checkpoint::{Checkpoint, Resident, WeightSummary, dtype_name};
pub(crate) use disk_cache::load_with_disk_cache;
pub(crate) use file_digest::file_digest;
pub use kind::ModelKind;
pub(crate) use language::{LanguageSpec, MeasuredModel, no_adapters_over_hosts};
pub(crate) use network::Network;
pub(crate) use options::{Depth, LoadOptions, NetworkSettings};
pub(crate) use retrieval::RetrievalSpec;
pub(crate) use revision::revision;
pub(crate) use source::Sources;
pub(crate) use spec::{Fetched, ModelSpec, WORKING_CONTEXT, claim, fetch};
pub(crate) use speech::SpeechSpec;
pub(crate) use streaming::Footprint;
pub(crate) use tokenizers::{read_passage_tokenizer, read_tokenizer};
