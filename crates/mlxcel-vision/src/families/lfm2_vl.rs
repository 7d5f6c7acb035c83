//! LFM2-VL: a small image whole, and a large one as tagged tiles and a thumbnail, through SigLIP 2.

use std::ops::RangeInclusive;

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::layers::{Norm, named_activation};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::pixels::{Size, cut};
use mlxcel_image::{Expansion, Grid, ImageProcessor, MAX_PIXELS, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, text_width, token, token_side, with_defaults, with_outer_tying};
use crate::encoder::Encoder;
use crate::towers::{Projector, Vit, patch_grid, squares};

/// The epsilon of the projector's norm, which no config states.
const EPSILON: f32 = 1e-5;

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let top_level = json!({
        "image_token_id": 396, "downsample_factor": 2, "projector_hidden_size": 2560,
        "projector_hidden_act": "gelu", "projector_bias": true,
    });
    let text = json!({"model_type": "lfm2", "hidden_size": 2560});
    let config = match config.raw("tie_embedding") {
        Some(is_tied) => &config.with_fields(json!({"tie_word_embeddings": is_tied})),
        None => config,
    };
    with_outer_tying(&with_defaults(config, top_level, text, json!({}))?)
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let vision = Vit::with_siglip2_defaults(&config.section("vision_config")?)?;
    let factor = config.count("downsample_factor")?;
    let patch = vision.count("patch_size")?;
    preprocessor.only("downsample_factor", factor)?;
    preprocessor.only("encoder_patch_size", patch)?;
    let preprocessor = preprocessor.with_defaults(json!({
        "resample": 2, "image_mean": 0.5, "image_std": 0.5, "do_image_splitting": true,
        "min_tiles": 2, "max_tiles": 10, "tile_size": 512, "use_thumbnail": true,
        "min_image_tokens": 64, "max_image_tokens": 256, "max_pixels_tolerance": 2.0,
    }));
    let side = token_side(&vision, factor, &preprocessor)?;
    let pixels = |key: &str| match f64::from(preprocessor.size(key)?) * f64::from(side * side) {
        pixels if pixels <= MAX_PIXELS as f64 => Ok(pixels),
        _ => Err(preprocessor.invalid(key, "stands for more than 100 megapixels")),
    };
    let tiling = TilesAndThumbnail {
        patch: patch as u32,
        side,
        area: [pixels("min_image_tokens")?, pixels("max_image_tokens")?],
        splitting: Splitting::read(&preprocessor, side)?,
    };
    let marker = token(config, "image_token_id", token_name)?;
    ImageProcessor::new(&preprocessor, &marker, &marker, tiling)
}

/// How a large image is cut into tiles.
struct Splitting {
    counts: RangeInclusive<usize>,
    /// A tile's side in pixels.
    tile: u32,
    /// An image is large if it has this many times the pixels that are taken whole.
    tolerance: f64,
    has_thumbnail: bool,
}

impl Splitting {
    /// `None` if no image is split. A token has `side` pixels a side.
    fn read(preprocessor: &Config, side: u32) -> Result<Option<Self>> {
        if !preprocessor.flag("do_image_splitting")? {
            return Ok(None);
        }
        let fewest = preprocessor.count("min_tiles")? as usize;
        let most = preprocessor.count("max_tiles")? as usize;
        if fewest > most {
            return Err(preprocessor.invalid("min_tiles", "is more than `max_tiles`"));
        }
        if most == 1 {
            return Ok(None);
        }
        let tile = preprocessor.count("tile_size")? as u32;
        if !tile.is_multiple_of(side) {
            let complaint = format!("is {tile}, but a token has {side} pixels a side");
            return Err(preprocessor.invalid("tile_size", complaint));
        }
        if most as u64 * u64::from(tile).pow(2) > MAX_PIXELS {
            return Err(preprocessor.invalid("max_tiles", "stands for more than 100 megapixels"));
        }
        Ok(Some(Self {
            counts: fewest..=most,
            tile,
            tolerance: preprocessor.get("max_pixels_tolerance")?,
            has_thumbnail: preprocessor.flag("use_thumbnail")?,
        }))
    }

    /// The rows and columns of tiles whose shape is nearest to the image's, if `max_tiles` allows
    /// any. Of two that are as near, the larger wins if the image has over half of its pixels.
    fn layout(&self, (width, height): Size, max_tiles: usize) -> Option<Grid> {
        let [width, height] = [width, height].map(f64::from);
        let misfit = |grid: Grid| (width / height - grid.columns as f64 / grid.rows as f64).abs();
        let is_filled =
            |grid: Grid| 2.0 * width * height > grid.tokens() as f64 * f64::from(self.tile).powi(2);
        let layouts = |count: usize| {
            (1..=count)
                .filter(move |columns| count.is_multiple_of(*columns))
                .map(move |columns| Grid { rows: count / columns, columns })
        };
        let allowed = |count: &usize| count + usize::from(self.has_thumbnail) <= max_tiles;
        self.counts.clone().filter(allowed).flat_map(layouts).reduce(|best, next| {
            let wins =
                misfit(next) < misfit(best) || misfit(next) == misfit(best) && is_filled(next);
            if wins { next } else { best }
        })
    }
}

struct TilesAndThumbnail {
    /// The sides of a patch and of a token, in pixels.
    patch: u32,
    side: u32,
    /// The fewest and the most pixels of a thumbnail, or of an image that is taken whole.
    area: [f64; 2],
    splitting: Option<Splitting>,
}

impl TilesAndThumbnail {
    fn is_large(&self, size: Size, splitting: &Splitting) -> bool {
        let (width, height) = Grid::nearest(size, self.side).size(self.side);
        let pixels = f64::from(width.max(self.patch)) * f64::from(height.max(self.patch));
        pixels > self.area[1] * splitting.tolerance
    }

    fn add_whole(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let Grid { rows, columns } = Grid::nearest(image.dimensions(), self.side);
        let grid = Grid { rows: rows.max(1), columns: columns.max(1) }
            .within_area(image.dimensions(), self.side, self.area)
            .within_tiles(expansion.max_tiles());
        expansion.add_tile(grid.fill(image, self.side, expansion.resampler())?, grid.tokens());
        Ok(())
    }

    fn add_tiles(
        &self,
        image: &RgbImage,
        splitting: &Splitting,
        layout: Grid,
        expansion: &mut Expansion,
    ) -> Result<()> {
        let picture = layout.fill(image, splitting.tile, expansion.resampler())?;
        let tokens = (splitting.tile / self.side).pow(2) as usize;
        if layout.tokens() == 1 {
            expansion.add_tile(picture, tokens);
            return Ok(());
        }
        for (row, tiles) in (1..).zip(cut(&picture, splitting.tile)) {
            for (column, tile) in (1..).zip(tiles) {
                expansion.text += &format!("<|img_row_{row}_col_{column}|>");
                expansion.add_tile(tile, tokens);
            }
        }
        if splitting.has_thumbnail {
            expansion.text += "<|img_thumbnail|>";
            self.add_whole(image, expansion)?;
        }
        Ok(())
    }
}

impl Tiling for TilesAndThumbnail {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let size = image.dimensions();
        expansion.text += "<|image_start|>";
        if let Some(splitting) = &self.splitting
            && self.is_large(size, splitting)
            && let Some(layout) = splitting.layout(size, expansion.max_tiles())
        {
            self.add_tiles(image, splitting, layout, expansion)?;
        } else {
            self.add_whole(image, expansion)?;
        }
        expansion.text += "<|image_end|>";
        Ok(())
    }
}

/// The tower's config. The first releases count layers that they do not store, and name the last
/// stored one in `vision_feature_layer`.
fn tower_config(config: &Config, weights: &Weights) -> Result<Config> {
    const KEY: &str = "vision_feature_layer";
    let vision = Vit::with_siglip2_defaults(&config.section("vision_config")?)?;
    let layers = vision.count("num_hidden_layers")?;
    match config.optional::<i32>(KEY)? {
        Some(last) if !Vit::has_layer(weights, layers - 1) => {
            if !(-layers..layers).contains(&last) {
                return Err(config.invalid(KEY, format!("does not fit a tower of {layers} layers")));
            }
            Ok(vision.with_fields(json!({"num_hidden_layers": last.rem_euclid(layers) + 1})))
        }
        _ => Ok(vision),
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let tower = Vit::load(&tower_config(config, weights)?, weights, None)?;
    let factor = config.count("downsample_factor")?;
    let merged = tower.shape.width.saturating_mul(factor * factor);
    let weights = projector_weights(weights);
    let norm = (config.optional("projector_use_layernorm")?.unwrap_or(true))
        .then(|| Norm::layer(&weights.at("layer_norm"), merged, EPSILON, true))
        .transpose()?;
    let projector = load_projector(config, &weights, merged)?;
    Ok(Box::new(Lfm2Vl { tower, factor, norm, projector }))
}

pub(super) fn projector_weights(weights: &Weights) -> Weights {
    let places = ["model.multi_modal_projector", "multi_modal_projector"];
    weights.at(weights.find(&places, "linear_1.weight"))
}

/// Loads the projector's linear layers, which take `merged` features.
pub(super) fn load_projector(config: &Config, weights: &Weights, merged: i32) -> Result<Projector> {
    Projector::load(
        weights,
        ["linear_1", "linear_2"],
        [merged, config.size("projector_hidden_size")?, text_width(config)?],
        named_activation(config, "projector_hidden_act")?,
        config.flag("projector_bias")?,
    )
}

struct Lfm2Vl {
    tower: Vit,
    factor: i32,
    norm: Option<Norm>,
    projector: Projector,
}

impl Encoder for Lfm2Vl {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let [rows, columns] = patch_grid(pixels, self.tower.shape.patch);
        let features = self.tower.forward(pixels)?.reshape(&[1, rows, columns, -1])?;
        let merged = squares(&features, self.factor)?;
        match &self.norm {
            Some(norm) => self.projector.forward(&norm.forward(&merged)?),
            None => self.projector.forward(&merged),
        }
    }
}
