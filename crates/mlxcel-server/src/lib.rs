//! OpenAI's chat and text completion API over a [`Model`](mlxcel::Model).
//!
//! This crate is a part of the `mlxcel` binary, and makes no promise to other callers.

#![doc(hidden)]

mod chat;
mod choice;
mod completions;
mod error;
mod fields;
mod guard;
mod metrics;
mod reply;
mod routes;
mod stamps;
mod state;
mod tools;

pub use routes::serve;
pub use state::Settings;
