//! Embedding and reranking.

mod clients;
mod commands;
mod downloads;
mod library;
mod real_models;
mod references;
mod server;
mod support;
