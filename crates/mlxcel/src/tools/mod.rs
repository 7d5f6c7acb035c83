//! The command line's tools: `bench`, `convert`, `perplexity`, and the digest that ties a batch's
//! records to its model.
//!
//! This module exists for the `mlxcel` binary, and may change in any release.

mod bench;
mod calibration;
mod convert;
mod digest;
mod perplexity;

pub use bench::{BenchOptions, BenchReport, BenchRun, DecodeStep, FullLogitsRun, Machine, bench};
pub use calibration::{Calibrated, Calibration, CalibrationStage};
pub use convert::{convert, staging_folder};
pub use digest::{ModelDigest, load_with_digest};
pub use mlxcel_core::Conversion;
pub use perplexity::{Distance, Perplexity, perplexity};
