//! GLM-OCR and GLM-5's vision models: the whole image at its own size, stretched or padded to whole
//! tokens.

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::layers::{Activation, named_activation};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::pixels::pad;
use mlxcel_image::{Expansion, Grid, ImageProcessor, MAX_PIXELS, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, with_defaults};
use super::qwen3_vl::{
    WithinArea, merged_side, pixel_bounds, tagged_processor, tower_of, with_text_section,
};
use crate::encoder::Encoder;
use crate::towers::glm::GlmTower;

const TAGS: [&str; 2] = ["image_start_token_id", "image_end_token_id"];

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let [start, end, image] =
        if is_ocr(config)? { [59256, 59257, 59280] } else { [154830, 154831, 154854] };
    let top_level =
        json!({"image_start_token_id": start, "image_end_token_id": end, "image_token_id": image});
    let vision = json!({
        "depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16,
        "hidden_act": "silu", "attention_bias": true, "rms_norm_eps": 1e-5, "patch_size": 14,
        "temporal_patch_size": 2, "spatial_merge_size": 2, "out_hidden_size": 1536,
        "rope_theta": 10000, "projection_intermediate_size": 10240, "swiglu_limit": 10.0,
    });
    with_defaults(&with_text_section(config)?, top_level, json!({}), vision)
}

fn is_ocr(config: &Config) -> Result<bool> {
    Ok(config.model_type()? == "glm_ocr")
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let vision = config.section("vision_config")?;
    let side = merged_side(&vision, preprocessor)?;
    if !is_ocr(config)? {
        let tiling = Padded::read(preprocessor, side)?;
        return tagged_processor(config, preprocessor, token_name, TAGS, tiling);
    }
    let frames = vision.count("temporal_patch_size")?;
    preprocessor.only("temporal_patch_size", frames)?;
    let bounds = pixel_bounds(preprocessor, [112 * 112, 28 * 28 * 15000])?;
    // The bounds count a still picture once for each frame of a patch.
    let bounds = bounds.map(|pixels| pixels / f64::from(frames));
    let tiling = WithinArea::new(side, bounds, preprocessor)?.enlarging_slivers();
    tagged_processor(config, preprocessor, token_name, TAGS, tiling)
}

/// Keeps an image's shape, and pads it with black on the right and below to whole cells.
struct Padded {
    /// The sides of a token and of a cell, in pixels. A cell is usually one token.
    side: u32,
    cell: f64,
    /// The bounds on the number of cells.
    least: f64,
    most: f64,
}

impl Padded {
    fn read(preprocessor: &Config, side: u32) -> Result<Self> {
        let preprocessor = preprocessor.with_defaults(
            json!({"patch_expand_factor": 1, "min_image_tokens": 16, "max_image_tokens": 8000}),
        );
        let cell = f64::from(side) * f64::from(preprocessor.count("patch_expand_factor")?);
        let limit = MAX_PIXELS as f64 / (cell * cell);
        let least = f64::from(preprocessor.get::<u32>("min_image_tokens")?);
        if least.max(1.0) > limit {
            let complaint = "would enlarge every image past 100 megapixels";
            return Err(preprocessor.invalid("min_image_tokens", complaint));
        }
        let most = f64::from(preprocessor.length("max_image_tokens")?).min(limit);
        Ok(Self { side, cell, least, most })
    }

    /// The rows and columns of cells that an image is put on.
    fn cells(&self, edges @ [height, width]: [f64; 2]) -> [f64; 2] {
        let covering = |edges: [f64; 2]| edges.map(|edge| (edge / self.cell).ceil().max(1.0));
        let count = |[rows, columns]: [f64; 2]| rows * columns;
        let mut cells = covering(edges);
        if count(cells) < self.least {
            let scale = (self.least * self.cell * self.cell / (height * width)).sqrt();
            cells = covering(edges.map(|edge| (edge * scale).ceil()));
        }
        if count(cells) <= self.most {
            return cells;
        }
        // Bisects for the greatest height at which the image fits.
        let (mut best, mut low, mut high) = ([1.0; 2], 1.0, height);
        while low <= high {
            let middle = f64::midpoint(low, high).floor();
            let cells = covering([middle, (width * middle / height).floor()]);
            if count(cells) <= self.most {
                (best, low) = (cells, middle + 1.0);
            } else {
                high = middle - 1.0;
            }
        }
        best
    }
}

impl Tiling for Padded {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let edges @ [height, width] = [image.height(), image.width()].map(f64::from);
        let [rows, columns] =
            self.cells(edges).map(|cells| (cells * self.cell) as usize / self.side as usize);
        let grid = Grid { rows, columns }.within_tiles(expansion.max_tiles());
        let canvas = grid.size(self.side);
        let mut scale = (f64::from(canvas.1) / height).min(f64::from(canvas.0) / width);
        if height * width >= self.least * self.cell * self.cell {
            scale = scale.min(1.0);
        }
        let scaled = |edge: f64, room: u32| ((edge * scale) as u32).clamp(1, room);
        let size = (scaled(width, canvas.0), scaled(height, canvas.1));
        let content = expansion.resampler().resize(image, size)?;
        expansion.add_tile(pad(&content, canvas, (0, 0), [0; 3]), grid.tokens());
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let (vision, weights) = tower_of(config, weights)?;
    let (activation, merger_hidden) = if is_ocr(config)? {
        (named_activation(&vision, "hidden_act")?, 3 * vision.size("out_hidden_size")?)
    } else {
        vision.only("hidden_act", "silu")?;
        let clamped = Activation::ClampedSilu(vision.positive("swiglu_limit")?);
        (clamped, vision.size("projection_intermediate_size")?)
    };
    Ok(Box::new(GlmTower::load(&vision, &weights, activation, merger_hidden)?))
}

impl Encoder for GlmTower {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        self.forward(pixels)
    }
}
