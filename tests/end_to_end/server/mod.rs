//! `mlxcel serve`, over HTTP on loopback.

pub mod agents;
mod audio;
mod config;
mod engine;
mod infill;
mod limits;
mod load;
mod media;
mod ollama;
mod one_reader;
mod origins;
mod policies;
mod properties;
mod retrieval;
mod rollouts;
mod routes;
mod sampling_defaults;
mod several_models;
mod speculation;
