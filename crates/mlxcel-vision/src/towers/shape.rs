//! A tower's sizes, and how they cut a picture into patches.

use mlx_rs::Array;
use mlxcel_core::backend::ops::narrow;
use mlxcel_core::{Config, Result};
use serde_json::json;

/// The sizes that every vision transformer's config states.
#[derive(Clone, Copy)]
pub(crate) struct TowerShape {
    pub width: i32,
    pub heads: i32,
    pub layers: i32,
    /// The sides of a tile and of a patch, in pixels.
    pub side: i32,
    pub patch: i32,
}

impl TowerShape {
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

    /// How many patches lie along a side of a tile.
    pub fn grid(self) -> i32 {
        self.side / self.patch
    }
}

/// Cuts `[N, H, W, C]` into squares of `size`, and flattens each: `[N, squares, size² · C]`.
/// On pixels that makes patches; on features it is the pixel shuffle.
pub(crate) fn squares(x: &Array, size: i32) -> Result<Array> {
    let count = x.dim(0);
    let [rows, columns] = patch_grid(x, size);
    let whole = narrow(&narrow(x, 1, 0..rows * size)?, 2, 0..columns * size)?;
    let by_square = whole.reshape(&[count, rows, size, columns, size * x.dim(3)])?;
    Ok(by_square.swap_axes(2, 3)?.reshape(&[count, rows * columns, -1])?)
}

/// Like [`squares`], but each square is flattened one channel after another.
pub(crate) fn squares_by_channel(x: &Array, size: i32) -> Result<Array> {
    let by_pixel = squares(x, size)?.reshape(&[x.dim(0), -1, size * size, x.dim(3)])?;
    Ok(by_pixel.swap_axes(2, 3)?.flatten(2, 3)?)
}

/// How many rows and columns of squares of `size` fit in `x`, which is `[N, H, W, C]`.
pub(crate) fn patch_grid(x: &Array, size: i32) -> [i32; 2] {
    [x.dim(1) / size, x.dim(2) / size]
}

/// RoPE's frequencies for `pairs` pairs. They fall from 1 towards the reciprocal of `rope_theta`.
pub(crate) fn rope_frequencies(config: &Config, head_dim: i32, pairs: i32) -> Result<Vec<f32>> {
    if head_dim % 4 != 0 {
        let complaint = format!("is {head_dim}, but RoPE on two axes needs a multiple of 4");
        return Err(config.invalid("head_dim", complaint));
    }
    let stated = config.maybe("rope_parameters", Config::section)?;
    let rope = stated
        .unwrap_or_else(|| config.clone())
        .with_defaults(json!({"rope_theta": config.raw("rope_theta")}));
    if rope.only("rope_type", "default").is_err() {
        rope.only("rope_type", "axial")?;
    }
    let theta = rope.positive("rope_theta")?;
    Ok((0..pairs).map(|pair| theta.powf(pair as f32 / pairs as f32).recip()).collect())
}
