//! Embedding and reranking from the command line.

mod commands;
mod conversions;
mod downloads;
mod judge;
mod real_models;
mod references;
