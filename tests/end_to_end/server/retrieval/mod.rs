//! Embedding and reranking over HTTP.

mod clients;
mod routes;
