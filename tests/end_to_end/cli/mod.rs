//! The `mlxcel` command, run as a process.

mod adapters;
mod bad_input;
mod batch;
mod chat;
mod decoding;
mod downloads;
mod drafters;
mod generate;
mod hosts;
mod launch;
mod measure;
mod media;
mod naming;
mod prompts;
mod real_models;
mod resume;
mod retrieval;
mod speech;
mod typing;
mod upgrade;
mod vision;
mod weights;
