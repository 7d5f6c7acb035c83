//! What the tests share: fixtures, the binary, an HTTP client, a mock Hub and a scripted model.

pub mod adapters;
pub mod arbitrary;
pub mod convert;
mod helpers;
pub mod http;
pub mod hub_mock;
pub mod media;
pub mod references;
pub mod retrieval;
pub mod scripted;
pub mod speech;

pub use helpers::*;
