//! LLaVA 1.6: an overview, then tiles at the resolution that suits the image, rejoined row by row.

use std::cmp::Reverse;

use image::RgbImage;
use mlx_rs::{Array, ops};
use mlxcel_core::backend::ops::{join, narrow, split};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::pixels::{Size, cut, pad};
use mlxcel_image::{Expansion, ImageProcessor, Mosaic, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, check_square, text_width, token};
use super::llava::{self, Llava};
use crate::encoder::Encoder;
use crate::towers::TowerShape;

const PINPOINTS: &str = "image_grid_pinpoints";

pub(super) fn defaults(config: &Config) -> Result<Config> {
    llava::defaults(&config.with_defaults(
        json!({PINPOINTS: [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]}),
    ))
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let shape = TowerShape::read(&llava::tower_config(config)?)?;
    let marker = token(config, "image_token_id", token_name)?;
    check_square(preprocessor, "size", shape.side)?;
    check_square(preprocessor, "crop_size", shape.side)?;
    if llava::tokens_per_tile(config)? != shape.grid().pow(2) {
        return Err(config.unsupported("vision_feature_select_strategy"));
    }
    let side = shape.side as u32;
    let pinpoints = config.get::<Vec<[u32; 2]>>(PINPOINTS)?;
    if pinpoints.as_flattened().iter().any(|&edge| edge % side != 0 || !(1..=8192).contains(&edge))
    {
        return Err(config.invalid(PINPOINTS, format!("must hold multiples of {side}, up to 8192")));
    }
    let canvases = pinpoints.into_iter().map(|[height, width]| (width, height)).collect();
    ImageProcessor::new(
        &llava::with_clip_defaults(preprocessor),
        &marker,
        &marker,
        AnyResolution { side, grid: shape.grid(), canvases },
    )
}

/// Tiles an image on the best of the config's canvases, after an overview.
struct AnyResolution {
    side: u32,
    grid: i32,
    canvases: Vec<Size>,
}

impl AnyResolution {
    /// The canvas that keeps the most of the image's pixels. The smallest canvas wins a tie.
    fn best_canvas(&self, image: &RgbImage, max_tiles: usize) -> Option<Size> {
        let (width, height) = (f64::from(image.width()), f64::from(image.height()));
        let merit = |&(across, down): &Size| {
            let scale = (f64::from(across) / width).min(f64::from(down) / height);
            let kept = ((width * scale).floor() * (height * scale).floor()).min(width * height);
            (Reverse(kept as u64), across * down)
        };
        let is_allowed =
            |(across, down): &Size| ((across * down / self.side.pow(2)) as usize) < max_tiles;
        self.canvases.iter().copied().filter(is_allowed).min_by_key(merit)
    }
}

impl Tiling for AnyResolution {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let resampler = expansion.resampler();
        let per_tile = self.grid.pow(2) as usize;
        let mut tiles = vec![resampler.resize(image, (self.side, self.side))?];
        let Some(canvas) = self.best_canvas(image, expansion.max_tiles()) else {
            expansion.add_group(tiles, None, per_tile + 1);
            return Ok(());
        };
        let (width, height) = (f64::from(image.width()), f64::from(image.height()));
        let scale = (f64::from(canvas.0) / width).min(f64::from(canvas.1) / height);
        let fitted = |edge: f64, limit: u32| ((edge * scale).ceil() as u32).min(limit);
        let size = (fitted(width, canvas.0), fitted(height, canvas.1));
        let corner = ((canvas.0 - size.0) / 2, (canvas.1 - size.1) / 2);
        tiles.extend(
            cut(&pad(&resampler.resize(image, size)?, canvas, corner, [0; 3]), self.side).concat(),
        );

        let [across, down] = [canvas.0, canvas.1].map(|edge| (edge / self.side) as i32 * self.grid);
        let scale = (f64::from(across) / width).min(f64::from(down) / height);
        let kept = [(height, down), (width, across)].map(|(edge, patches)| {
            let margin = (patches - (edge * scale + 5e-8) as i32) / 2;
            margin..patches - margin
        });
        let tokens = per_tile + kept[0].len() * (kept[1].len() + 1);
        expansion.add_group(tiles, Some(Mosaic { columns: across / self.grid, kept }), tokens);
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let name =
        if weights.has("model.image_newline") { "model.image_newline" } else { "image_newline" };
    Ok(Box::new(LlavaNext {
        tiles: Llava::load(config, weights)?,
        newline: weights.tensor(name, &[text_width(config)?])?,
    }))
}

struct LlavaNext {
    tiles: Llava,
    newline: Array,
}

impl Encoder for LlavaNext {
    fn encode(&self, pixels: &Array, group: &TileGroup) -> Result<Array> {
        let features = self.tiles.encode(pixels, group)?;
        let grid = self.tiles.tower.shape.grid();
        let width = self.newline.dim(0);
        let Some(Mosaic { columns, kept: [rows, across] }) = group.mosaic.clone() else {
            return join(&[features, self.newline.reshape(&[1, 1, width])?], 1);
        };
        let [overview, tiles] = split(&features, 0, [1, features.dim(0) - 1])?;
        let whole = tiles
            .reshape(&[-1, columns, grid, grid, width])?
            .swap_axes(1, 2)?
            .reshape(&[-1, columns * grid, width])?;
        let kept = narrow(&narrow(&whole, 0, rows)?, 1, across)?;
        let lines =
            join(&[kept.clone(), ops::broadcast_to(&self.newline, &[kept.dim(0), 1, width])?], 1)?;
        join(&[overview, lines.flatten(0, 1)?.expand_dims(0)?], 1)
    }
}
