//! Runs the passes of a plan on a model.

mod decode;
mod dispatch;
mod draft;
mod forward;
mod guesser;
mod images;
mod predict;
mod prefill;
mod runner;
mod snapshot;

pub(super) use forward::measured_layout;
pub(super) use runner::{Runner, guarded};
