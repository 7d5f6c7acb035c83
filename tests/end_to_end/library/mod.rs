//! The `mlxcel` crate, and the tokenizers and chat templates that it exposes.

mod adapters;
mod api;
mod conversations;
pub mod fitting;
mod retrieval;
mod shared;
mod speech;
mod streaming;
mod template_properties;
pub mod tokenizers;
