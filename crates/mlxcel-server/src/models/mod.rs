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
pub use catalog::ModelSource;
pub(crate) use changes::Change;
pub use changes::load_given_adapters;
pub(crate) use folder::CheckedFolder;
pub use folder::UpdateRoot;
pub(crate) use lease::Lease;
pub use pool::{Defaults, ModelSettings};
pub use registry::Models;
pub(crate) use registry::{ModelInfo, ModelStats};
