//! The parts of a family that turn pixels and sound into embeddings.

use mlx_rs::Array;
use mlxcel_core::Result;
use mlxcel_image::TileGroup;

/// A vision tower, and the projector that maps its features into the text model's embedding space.
pub(crate) trait Encoder {
    /// Encodes the `pixels` of `group` as `[1, tokens, D]`. A family that also feeds features to
    /// the text model's first layers (DeepStack) stacks those along axis 0.
    fn encode(&self, pixels: &Array, group: &TileGroup) -> Result<Array>;

    /// Whether an image's tokens attend to each other bidirectionally in the text model.
    fn is_bidirectional(&self) -> bool {
        false
    }
}

/// An audio tower, and the projector that maps its features into the text model's embedding space.
pub(crate) trait AudioEncoder {
    /// Encodes `frames`, `[1, frames, width]`, as `[1, tokens, D]`.
    fn encode(&self, frames: &Array) -> Result<Array>;
}
