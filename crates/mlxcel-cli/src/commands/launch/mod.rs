//! `mlxcel launch`.

mod agent;
mod claude;
mod codex;
mod endpoint;
mod leash;
mod opencode;
mod own_server;
mod run;

pub use run::{Args, run};
