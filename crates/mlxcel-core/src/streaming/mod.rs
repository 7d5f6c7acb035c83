//! Weights that stay on the disk, for a model that is larger than its memory.
//!
//! | Weights | Are read |
//! |---|---|
//! | A tower's linear layers | One at a time, as an image goes through them: [`OnDisk`] |
//! | A table of embeddings | By row: [`OnDisk`] |
//! | Experts | Into the slots of an [`ExpertCache`] for each layer, on other threads |
//!
//! All of them are read from the checkpoint's own files with `pread`. A mapped file would be slower on
//! a Mac, and would crash the process if it shrank.

mod cache;
mod counts;
mod file;
mod on_disk;
mod place;
mod plan;
mod readers;
mod slot_stack;
mod slots;
mod stored;
mod streamer;
mod usage;

pub(crate) use cache::{ExpertCache, Wave};
pub use counts::ExpertCounts;
pub(crate) use file::{Extent, WeightFile};
pub(crate) use on_disk::OnDisk;
pub(crate) use place::Place;
pub(crate) use plan::Mixture;
pub use plan::{Streamable, Streaming};
pub(crate) use stored::StoredMatrix;
pub use streamer::Streamer;
