//! What each family computes of an image.

use mlx_rs::Array;
use mlxcel_core::Result;
use mlxcel_image::TileGroup;

/// A tower and its projector.
pub(crate) trait Encoder {
    /// The `pixels` of `group` to `[1, tokens, D]`, in the text model's embedding space. Any
    /// further sets of features, for the text model's first layers, follow along axis 0.
    fn encode(&self, pixels: &Array, group: &TileGroup) -> Result<Array>;

    /// Whether a group's tokens see each other both ways in the text model.
    fn attends_both_ways(&self) -> bool {
        false
    }
}
