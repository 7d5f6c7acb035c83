//! The models of a server: which there are, and which are in memory.

mod adapters;
mod catalog;
mod changes;
mod eviction;
mod folder;
mod gate;
mod lease;
mod lifecycle;
mod pool;
mod registry;
mod update;

pub use adapters::AdapterSource;
pub use catalog::Source;
pub(crate) use folder::Folder;
pub use folder::UpdateRoot;
pub(crate) use lease::Lease;
pub use pool::{Defaults, ModelSettings};
pub use registry::Models;
pub(crate) use registry::{Listed, Usage};
