//! What the decoder of an encoder-decoder model sees of the encoder's output.

use mlx_rs::Array;

use crate::Digest;

/// The keys and values that cross-attention reads, for one output of an encoder.
///
/// They are computed once, and shared by every sequence that decodes that output. They never grow, so
/// they are no part of a [`Cache`](crate::Cache), and whoever holds them accounts for their memory.
pub struct CrossKv {
    /// For each cross-attention layer, its keys and its values: `[1, H, S, D]`.
    pub(crate) layers: Vec<[Array; 2]>,
    /// Keeps sequences of different outputs from sharing a cached prefix.
    pub(crate) salt: Digest,
}

impl CrossKv {
    pub(crate) fn new(layers: Vec<[Array; 2]>) -> Self {
        Self { layers, salt: std::array::from_fn(|_| fastrand::u8(..)) }
    }

    /// Every array that it holds, in the order of the layers.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.layers.iter().flatten()
    }
}
