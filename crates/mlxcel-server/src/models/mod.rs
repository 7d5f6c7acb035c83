//! The models of a server: which there are, and which are in memory.
//!
//! [`Models`] finds a request's model in the `catalog`, and hands out a [`Lease`] on it. Each model in
//! memory has a slot in the `pool`, and a task (`lifecycle`) that makes room for it, loads it and
//! unloads it. That is the same for every kind of model. A trainer's updates are a [`Change`].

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
mod settings;
mod stay;
mod update;

pub use adapters::AdapterSource;
pub(crate) use catalog::Entry;
pub(crate) use changes::Change;
pub use changes::load_given_adapters;
pub(crate) use folder::CheckedFolder;
pub use folder::UpdateRoot;
pub(crate) use lease::Lease;
pub use registry::Models;
pub(crate) use registry::{ModelInfo, ModelStats};
pub use settings::{Defaults, ModelSettings, ModelSource, PoolSettings};
pub(crate) use stay::Stay;
