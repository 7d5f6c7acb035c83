//! Muse Glimmer's tower: a learnt grid of positions, RoPE, and windows as large as that grid.

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::cast;
use mlxcel_core::layers::{Linear, NO_LORA, Norm, layers_of_type, named_activation};
use mlxcel_core::{Config, Result, Weights};

use super::positions::{Filter, PositionGrid};
use super::windows::Stack;
use super::{BlockSpec, patch_grid, squares, squares_by_channel};

/// The epsilon of the layers' norms is fixed. The config's is for the first norm and the last.
const LAYER_EPSILON: f32 = 1e-5;

pub(crate) struct MuseTower {
    patch: i32,
    patches: Linear,
    positions: PositionGrid,
    /// Whether the positions are stretched over the picture's own rows and columns.
    upright: bool,
    first_norm: Norm,
    stack: Stack,
    last_norm: Norm,
    merge: i32,
}

impl MuseTower {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let spec = BlockSpec::read(config, named_activation(config, "hidden_act")?, LAYER_EPSILON)?;
        let width = spec.mlp.width;
        let epsilon = config.positive("layer_norm_eps")?;
        let side = config.count("pos_emb_height")?;
        config.only("pos_emb_width", side)?;
        let depth = config.count("num_hidden_layers")?;
        let kinds = ["window_attention", "full_attention"];
        let windowed = layers_of_type(config, "layer_types", kinds, |index| {
            (index + 1) % 4 != 0 && index + 1 != depth
        })?;
        let layers = weights.at("layers").renamed(&[("up_proj", "fc1"), ("down_proj", "fc2")]);
        // The reference counts rows and columns from 1, but RoPE sees only their differences.
        let stack = Stack::load(config, &spec, depth, &layers)?.with_column_first();
        let embedder = weights.at("patch_embedder");
        let positions = embedder.at("position_embedding_table").table(&[side * side, width])?;
        Ok(Self {
            patch: config.count("patch_size")?,
            patches: load_patches(config, &embedder.at("patch_embedding"))?,
            positions: PositionGrid::new(&positions, [side; 2], Filter::ZeroPadded)?,
            upright: config.flag("use_ij_pos_encoding")?,
            first_norm: Norm::layer(&weights.at("ln_pre"), width, epsilon, true)?,
            stack: stack.with_windows(side, |index| windowed[index]),
            last_norm: Norm::layer(&weights.at("ln_post"), width, epsilon, true)?,
            merge: config.count("merge_size")?,
        })
    }

    /// `[1, H, W, 3]` to `[1, tokens, merge² · width]`.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let grid @ [rows, columns] = patch_grid(pixels, self.patch);
        let patches = self.patches.forward(&squares(pixels, self.patch)?, NO_LORA)?;
        // The first release stretches its positions over a picture with the sides exchanged, and
        // then deals them out in reading order.
        let stretched = if self.upright { grid } else { [columns, rows] };
        let x = self.first_norm.forward(&self.positions.add_to(&patches, stretched)?)?;
        let x = self.stack.forward(&x, grid)?;
        let x = self.last_norm.forward(&x)?;
        squares_by_channel(&x.reshape(&[1, rows, columns, -1])?, self.merge)
    }
}

/// Loads the patch embedding, whose inputs are a few video frames, one channel after another. A
/// still picture is repeated in every frame, so the frames' weights are summed.
fn load_patches(config: &Config, weights: &Weights) -> Result<Linear> {
    let width = config.size("hidden_size")?;
    let area = config.count("patch_size")?.saturating_pow(2);
    let frames = config.count("patch_temporal")?;
    let stored = weights.table(&[width, area.saturating_mul(3 * frames)])?;
    let by_frame = cast(&stored, Dtype::Float32)?.reshape(&[width, frames, 3, area])?;
    let matrix = by_frame.sum_axis(1, false)?.swap_axes(1, 2)?.flatten(1, 2)?;
    Linear::from_floats(cast(&matrix, weights.dtype())?, None, weights)
}
