//! `mlxcel transcribe`.

mod checkpoints;
mod command;
mod real_models;
