//! What each family computes of an image.

use mlx_rs::Array;
use mlxcel_core::Result;

use crate::Piece;

/// A tower and its projector.
pub(crate) trait Encoder {
    /// The `pixels` of `piece` to `[1, tokens, D]`, in the text model's embedding space. Any
    /// further sets of features, for the text model's first layers, follow along axis 0.
    fn encode(&self, pixels: &Array, piece: &Piece) -> Result<Array>;

    /// Whether a piece's tokens see each other both ways in the text model.
    fn attends_both_ways(&self) -> bool {
        false
    }
}
