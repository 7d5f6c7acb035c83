//! The `mlxcel` binary and the library under it, used as their users use them.

mod chat;
mod generate;
mod hub;
mod library;
mod measure;
mod prompts;
mod real_models;
mod references;
mod shared;
mod support;
