//! The Hugging Face Hub, and the cache of what was downloaded from it.

mod cache;
mod client;
mod downloads;
mod environment;
mod modules;
mod name;
mod retry;
mod snapshot;
mod transfer;

pub(crate) use downloads::find_download;
pub use downloads::{list_downloads, remove_download, whole_downloads};
pub(crate) use name::HubName;
pub use snapshot::Download;
pub(crate) use snapshot::SETTINGS_FILES;
pub(crate) use snapshot::{Observer, Part, Snapshot};
