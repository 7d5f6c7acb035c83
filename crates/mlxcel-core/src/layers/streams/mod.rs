//! Decoders that carry several vectors from block to block, side by side on the last axis.

mod connection;
mod depth;
mod gated;
mod mixed;
mod ngrams;

pub use connection::{mean_of_streams, spread_into_streams};
pub use depth::{DepthLayer, DepthQueries};
pub use gated::{GatedStreams, NormWeights};
pub use mixed::MixedStreams;
pub use ngrams::NGrams;
