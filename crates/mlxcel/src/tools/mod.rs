//! The command line's tools. They may change in any release.

mod bench;
mod convert;
mod perplexity;

pub use bench::BenchOptions;
pub use convert::staging_folder;
pub use mlxcel_base::{decode_stream, decode_text, read_text, replace_non_finite};
pub use mlxcel_core::Conversion;
pub use mlxcel_hub::{list_downloads, remove_download, whole_downloads};

pub use crate::engine::Status;
pub use crate::model::{LocalModel, ModelDigest, PreparedPrompt, SharedLoader, drop_oldest_turns};
pub use crate::model::{LocalRetriever, ModelKind, PairLimits, Retriever, Servable};
pub use mlxcel_text::ExactJson;
pub use mlxcel_text::template::template_in;
