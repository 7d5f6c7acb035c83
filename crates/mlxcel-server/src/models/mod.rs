//! The models of a server: which there are, and which are in memory.

mod catalog;
mod eviction;
mod lease;
mod lifecycle;
mod pool;
mod registry;

pub use catalog::Source;
pub(crate) use lease::Lease;
pub use pool::{Defaults, ModelSettings};
pub use registry::Models;
pub(crate) use registry::{Listed, Usage};
