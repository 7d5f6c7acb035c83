//! Decoders that carry several vectors from block to block, side by side on the last axis.

mod connection;
mod mixed;

pub use connection::{mean_of_streams, spread_into_streams};
pub use mixed::MixedStreams;
