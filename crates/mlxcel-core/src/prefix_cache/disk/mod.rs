//! The prefix cache on disk. `docs/prefix-cache.md` describes its files.

mod entry;
mod file;
mod folder;
mod handle;
mod index;
mod listing;
#[cfg(test)]
mod load_tests;
mod owner;
mod queue;
mod read;
mod root;
mod space;
#[cfg(test)]
mod tests;
mod write;

pub use handle::{DiskCache, DiskKey, DiskKeys, Removal};
pub(crate) use read::{Found, Lookup, is_worth_reading};
pub(crate) use root::root;
pub(crate) use write::Save;
