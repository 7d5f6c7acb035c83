//! The prefix cache on disk. `docs/memory.md` describes its files.

mod entry;
mod file;
mod folder;
mod handle;
mod index;
mod queue;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub use handle::{DiskCache, DiskKeys};
pub(crate) use index::root;
pub(crate) use read::{Found, Lookup, is_worth_reading};
pub(crate) use write::Save;
