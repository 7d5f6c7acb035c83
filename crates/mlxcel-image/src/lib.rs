//! Images on their way to a vision model: decoding, resizing and tiling.
//!
//! - An [`Image`] is a decoded picture.
//! - An [`ImageProcessor`] turns an image into an [`Expansion`]: the text that replaces the image's
//!   marker in a prompt, and the [`TileGroup`]s whose features fill that text's placeholder tokens.
//! - A [`Tiling`] is one family's way to cut an image up. `mlxcel-vision` has one for each family,
//!   built from [`Grid`] and [`pixels`].
//!
//! The crate needs no MLX, so the tokenizer can expand images on the caller's thread.

mod backdrop;
mod decode;
mod grid;
pub mod pixels;
mod processor;

pub use backdrop::Backdrop;
pub use decode::{Image, MAX_PIXELS, count_pixels};
pub use grid::Grid;
pub use processor::{Expansion, FrameNormalizer, ImageProcessor, Mosaic, TileGroup, Tiling};
