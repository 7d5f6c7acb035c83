//! Embedding and reranking from the command line.

mod commands;
mod downloads;
mod real_models;
mod references;
