//! OpenAI's chat and text completion API over one [`Model`](mlxcel::Model) or several.
//!
//! This crate is a part of the `mlxcel` binary, and makes no promise to other callers.

#![doc(hidden)]

mod body;
mod chat;
mod choice;
mod completions;
mod connections;
mod error;
mod fields;
mod guard;
mod log;
mod metrics;
mod models;
mod reply;
mod routes;
mod stamps;
mod start;
mod state;
mod tools;

pub use models::{Defaults, ModelSettings, Models, Source};
pub use routes::serve;
pub use state::Settings;
