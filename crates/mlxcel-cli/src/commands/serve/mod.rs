//! `mlxcel serve`.

mod args;
mod config;
mod plan;
mod run;

pub use args::Args;
pub use run::run;
