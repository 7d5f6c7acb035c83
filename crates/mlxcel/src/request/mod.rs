//! One request to a language model, apart from the model itself.
//!
//! On the caller's thread, [`GenerateOptions`] and an encoded prompt become core's `Request`, with a
//! [`ReplyPlan`] for what the reply is held to. Each sample gets a [`Session`], which crosses to the
//! engine's thread and there turns the scheduler's tokens into [`Event`]s.

mod adapter;
mod canceller;
mod event;
mod generation_config;
mod options;
mod reply_plan;
mod rules;
mod sampling;
mod session;
pub(crate) mod truncation;

pub use adapter::Adapter;
pub(crate) use adapter::WeakAdapter;
pub use canceller::Canceller;
pub use event::{Completion, Event};
pub(crate) use generation_config::GenerationConfig;
pub use options::GenerateOptions;
pub(crate) use reply_plan::ReplyPlan;
pub use sampling::SamplingOverrides;
pub(crate) use session::{Session, rate};
