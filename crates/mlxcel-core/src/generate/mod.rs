//! The generate loop: continuous batching, chunked prefill and speculative decoding.
//!
//! A [`Scheduler`] takes [`Request`]s. Each of its steps is planned from plain numbers (`plan`), run
//! on the model (`runner`), and reported as [`Event`]s. A [`Generation`] is a scheduler with one
//! request, as an iterator.

mod config;
mod diffusion;
mod event;
mod generation;
mod last_row;
mod options;
mod plan;
mod queue;
mod request;
mod reuse;
mod runner;
mod scheduler;
mod speculative;
mod survey;
mod task;

pub use config::SchedulerConfig;
pub use event::{Event, FinishReason, Update};
pub use generation::Generation;
pub use last_row::logits_at_position;
pub use options::{DiffusionOptions, DraftSource, Options};
pub use plan::Limits;
pub use request::{DraftHints, ImageEncoder, PromptImage, Request};
pub use scheduler::{Load, Scheduler};
pub use speculative::check_draft;

pub use crate::sampling::{Constraint, EndThinkBoost, Forced, Token, apply_end_think_logit_boost};
