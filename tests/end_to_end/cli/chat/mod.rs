//! `mlxcel chat`.

mod dropping;
mod models;
// The binary has no tests of its own, and a process for each case would be slow.
#[path = "../../../../crates/mlxcel-cli/src/commands/chat/paths.rs"]
mod paths;
mod saving;
mod support;
mod turns;
