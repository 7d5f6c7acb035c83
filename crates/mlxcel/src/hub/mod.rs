//! The Hugging Face Hub, and the cache of what was downloaded from it.

mod downloads;
mod snapshot;

pub use downloads::{list_downloads, remove_download};
pub use snapshot::Download;
pub(crate) use snapshot::{Observer, Snapshot, is_hub_id};
