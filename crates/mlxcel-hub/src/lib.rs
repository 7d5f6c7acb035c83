//! The Hugging Face Hub, and the cache of what was downloaded from it.
//!
//! The cache has the layout and the locks of Python's `huggingface_hub`, and obeys the same
//! environment variables, so the two share their downloads.
//!
//! - A [`HubName`] is a model's id with its revision.
//! - A [`Snapshot`] is one commit of a model in the cache. It downloads each [`Part`] of the model
//!   when that is needed, and tells an [`Observer`] of its progress.
//! - [`list_downloads`] and [`remove_download`] manage the cache.
//!
//! The crate needs no MLX.

mod cache;
mod client;
mod downloads;
mod environment;
mod modules;
mod name;
mod retry;
mod snapshot;
mod transfer;

pub use downloads::{Downloaded, find_download, list_downloads, remove_download, whole_downloads};
pub use name::HubName;
pub use snapshot::{Download, OPTIONAL_CONFIGS, Observer, Part, Snapshot};
