//! The generate loop: a prompt in chunks, then one token at a time.

mod boost;
mod caches;
mod diffusion;
mod draw;
mod event;
mod generation;
mod guide;
mod last_row;
mod lookup;
mod options;
mod pace;
mod persist;
mod plan;
mod prefix_cache;
mod request;
mod reuse;
mod run;
mod scheduler;
mod task;

pub use boost::{EndThinkBoost, apply_end_think_logit_boost};
pub use event::{Event, FinishReason, Token};
pub use generation::Generation;
pub use last_row::logits_at_position;
pub use options::{DiffusionOptions, Options};
#[doc(hidden)]
pub use {
    plan::Limits,
    request::{Constraint, Drafter, PlacedImage, Request, check_draft},
    scheduler::{Load, Scheduler, Update},
};
