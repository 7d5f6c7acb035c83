//! The prefix cache on disk. `docs/prefix-cache.md` describes its files.

mod entry;
mod file;
mod folder;
mod handle;
mod index;
mod owner;
mod queue;
mod read;
mod root;
#[cfg(test)]
mod tests;
mod write;

pub use handle::{DiskCache, DiskKeys, Removal};
pub(crate) use read::{Found, Lookup, is_worth_reading};
pub(crate) use root::root;
pub(crate) use write::Save;
