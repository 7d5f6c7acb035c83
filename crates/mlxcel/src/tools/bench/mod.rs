//! Prefill and decode speed, measured on random tokens.

mod decode_step;
mod report;
mod run;
mod timing;
mod workload;

pub use report::{BenchReport, BenchRun, DecodeStep, FullLogitsRun, Machine};
pub use run::{BenchOptions, bench};
