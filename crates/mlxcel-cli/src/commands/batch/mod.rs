//! `mlxcel generate --batch`: JSON Lines in and out.

mod fingerprint;
mod output_file;
mod request;
mod resume;
mod run;

pub use fingerprint::FlagDigests;
pub use run::Batch;
