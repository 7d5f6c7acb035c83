//! Checkpoints: their recorded results, their formats, and converting them.

mod bf16;
mod calibration;
mod checkpoints;
mod convert;
mod converters;
mod group_sizes;
mod hadamard;
mod properties;
mod real_models;
mod references;
mod streaming;
mod unread_tensors;
mod vendors;
