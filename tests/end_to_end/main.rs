//! The `mlxcel` binary and the library under it, used as their users use them.

mod agents;
mod bad_input;
mod batch;
mod bf16;
mod chat;
mod checkpoints;
mod conversations;
mod convert;
mod decoding;
mod engine;
mod fitting;
mod generate;
mod http;
mod hub;
mod hub_mock;
mod library;
mod limits;
mod load;
mod measure;
mod prompts;
mod properties;
mod real_models;
mod references;
#[path = "../release/examples/mod.rs"]
mod release_examples;
mod rollouts;
mod sampling_defaults;
mod scripted;
mod server;
mod several_models;
mod shared;
mod support;
mod tokenizers;
mod typing;
mod vision;
