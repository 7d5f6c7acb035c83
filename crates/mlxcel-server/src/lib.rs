//! OpenAI's and Anthropic's APIs over one [`Model`](mlxcel::Model) or several.
//!
//! This crate is a part of the `mlxcel` binary, and makes no promise to other callers.

#![doc(hidden)]

mod anthropic;
mod connections;
mod error;
mod guard;
mod log;
mod metrics;
mod model_list;
mod models;
mod openai;
mod policy;
mod reply;
pub mod request;
mod responses;
mod retrieval;
mod routes;
mod stamps;
mod state;

pub use error::ApiError;
pub use models::{AdapterSource, Defaults, ModelSettings, Models, Source, UpdateRoot};
pub use routes::serve;
pub use state::Settings;
