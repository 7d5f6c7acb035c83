//! A tower's sizes, and how they cut a picture into patches.

use mlx_rs::Array;
use mlxcel_core::{Config, Result};

/// The sizes that every vision transformer's config states.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub width: i32,
    pub heads: i32,
    pub layers: i32,
    /// Pixels along a tile and along a patch.
    pub side: i32,
    pub patch: i32,
}

impl Shape {
    pub fn read(config: &Config) -> Result<Self> {
        config.only("num_channels", 3)?;
        let shape = Self {
            width: config.size("hidden_size")?,
            heads: config.count("num_attention_heads")?,
            layers: config.count("num_hidden_layers")?,
            side: config.count("image_size")?,
            patch: config.count("patch_size")?,
        };
        if shape.width % shape.heads != 0 {
            return Err(config.invalid("num_attention_heads", "does not divide the hidden size"));
        }
        if !(1..=256).contains(&shape.grid()) {
            return Err(
                config.invalid("patch_size", "must cut the image into 1 to 256 patches a side")
            );
        }
        Ok(shape)
    }

    /// Patches along a tile.
    pub fn grid(self) -> i32 {
        self.side / self.patch
    }
}

/// Cuts `[N, side, side, C]` into squares of `size`, and flattens each: `[N, squares, size² · C]`.
/// On pixels that makes patches; on features it is the pixel shuffle.
pub(crate) fn squares(x: &Array, size: i32) -> Result<Array> {
    let count = x.dim(0);
    let grid = x.dim(1) / size;
    let channels = x.dim(3);
    let whole = |x: &Array, axis| mlxcel_core::ops::narrow(x, axis, 0..grid * size);
    let by_square =
        whole(&whole(x, 1)?, 2)?.reshape(&[count, grid, size, grid, size * channels])?;
    Ok(by_square.swap_axes(2, 3)?.reshape(&[count, grid * grid, -1])?)
}
