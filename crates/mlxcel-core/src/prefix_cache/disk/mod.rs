//! The prefix cache on disk. `docs/internals/prefix-cache-files.md` describes its files.
//!
//! A finished sequence is stored as an *entry*, a JSON file with its tokens and the shapes of its
//! state, and as *state files*. A state file is a *block* of 256 tokens of the KV cache, or a
//! *snapshot* of the layers that cannot rewind: sliding windows and recurrent layers. All names
//! derive from a *root*, a digest of the model, the adapter and the cache salt.
//!
//! [`DiskCache`] is the engine's handle. Behind it, one thread runs each [`Lookup`] and another
//! each [`Save`].

mod entry;
mod file;
mod folder;
mod handle;
mod index;
mod listing;
mod queue;
mod read;
mod root;
mod space;
#[cfg(test)]
mod stress_tests;
#[cfg(test)]
mod tests;
mod write;

pub use handle::{DiskCache, DiskKey, DiskKeys, Removal};
pub(crate) use read::{Found, Lookup, is_worth_reading};
pub(crate) use root::root;
pub(crate) use write::Save;
