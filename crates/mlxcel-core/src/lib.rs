//! The engine under mlxcel: the [`LanguageModel`] trait, its [`Cache`], and the [`generate`] loop.
//!
//! Everything here holds MLX arrays, which only the thread that made them can evaluate. Most
//! programs want the `mlxcel` crate, which owns such a thread.

pub mod backend;
mod cache;
mod digest;
pub mod generate;
pub mod layers;
mod layout;
pub mod lora;
mod model;
mod prefix_cache;
mod sampling;
mod stage;
mod weights;

// Parts that the other crates of this workspace build on. They may change in any release.
#[doc(hidden)]
pub mod distributed;

pub use backend::{KernelChoice, Precision};
pub use cache::{Cache, SequenceId, Step};
pub use digest::Digest;
pub use layout::Layout;
pub use lora::{Adapters, FittedAdapter, Origins};
pub use mlxcel_base::{Config, Error, ErrorKind, Result};
pub use model::LanguageModel;
pub use sampling::{LogprobsMode, Sampling};
pub use weights::Weights;
#[doc(hidden)]
pub use {
    cache::ImageSpan, layout::Diffusion, layout::Prediction, layout::StateSize,
    prefix_cache::disk::DiskCache, prefix_cache::disk::DiskKey, prefix_cache::disk::DiskKeys,
    prefix_cache::disk::Removal, stage::PipelineStage, weights::Conversion,
};
