//! The engine under mlxcel: the [`LanguageModel`] trait, its [`Cache`], and the [`generate`] loop.
//!
//! | Type | Job |
//! |---|---|
//! | [`LanguageModel`] | Embeds tokens, runs its layers and applies its head. It is immutable |
//! | [`Cache`] | The KV cache and recurrent state of any number of sequences |
//! | [`Batch`] | All that one pass computes. [`forward()`] runs it, and layers see it as a [`Step`] |
//! | [`generate::Scheduler`] | Continuous batching of requests within a memory budget |
//! | [`Weights`] | A checkpoint's tensors, from which a family builds its [`layers`] |
//!
//! Nearly everything here holds MLX arrays, which only the thread that made them can evaluate. Most
//! programs want the `mlxcel` crate, which owns such a thread. What that crate does not re-export
//! may change in any release.

pub mod backend;
mod cache;
pub mod calibration;
mod comparison;
mod digest;
pub mod distributed;
mod forward;
pub mod generate;
mod guard;
pub mod layers;
mod layout;
mod lora;
mod model;
mod prefix_cache;
mod sampling;
mod shortlist;
mod stage;
mod step;
mod streaming;
mod weights;

pub use backend::{KernelChoice, Precision};
pub use cache::{Cache, ImageSpan, SequenceId, StateSize};
pub use comparison::{Comparison, stream_logits};
pub use digest::Digest;
pub use forward::{Output, forward};
pub use layout::{Diffusion, Layout, Prediction};
pub use lora::{Adapters, FittedAdapter, LoraRows, NO_LORA, Origins};
pub use mlxcel_base::{Config, Error, ErrorKind, Result};
pub use model::{BlockHead, DraftHead, LanguageModel};
pub use prefix_cache::{DiskCache, DiskKey, DiskKeys, Removal};
pub use sampling::{LogprobsMode, Sampling};
pub use shortlist::Shortlist;
pub use stage::PipelineStage;
pub use step::{Batch, CrossKv, Step};
pub use streaming::{ExpertCounts, Streamable, Streamer, Streaming};
pub use weights::{Conversion, Plan, Weights};
