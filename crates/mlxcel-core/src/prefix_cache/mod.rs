//! Prefix caching: the state of finished sequences, kept for later prompts that start alike.
//!
//! That state stays in the scheduler's cache under a byte budget. With a folder, it also goes to the
//! disk, where it outlives the process.

mod disk;
mod memory;
mod tiers;

pub(crate) use disk::is_worth_reading;
pub use disk::{DiskCache, DiskKey, DiskKeys, Removal};
pub(crate) use tiers::{DiskLookup, PrefixCache};
