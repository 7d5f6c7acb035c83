//! The `mlxcel` binary and the library under it, used as their users use them.

mod cli;
mod library;
mod server;
mod support;
