//! Qwen3-VL and Qwen3.5: the whole image at its own size, with its tokens on a grid of positions.

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::{Config, Error, Result, Weights};
use mlxcel_image::{Expansion, Grid, ImageProcessor, MAX_PIXELS, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, token, token_side, with_defaults};
use super::llava::with_clip_defaults;
use crate::encoder::Encoder;
use crate::towers::QwenTower;

/// The longer side may be at most this many times the shorter.
const MAX_ASPECT_RATIO: f64 = 200.0;

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let model_type = config.model_type()?;
    let is_qwen3_5 = model_type.starts_with("qwen3_5");
    let [start, end, image] =
        if is_qwen3_5 { [248053, 248054, 248056] } else { [151652, 151653, 151655] };
    let top_level = json!({"vision_start_token_id": start, "vision_end_token_id": end, "image_token_id": image});
    // A text-only conversion may have the text model's fields at the top level.
    let text = config.maybe("text_config", Config::section)?.unwrap_or_else(|| config.clone());
    let mut text = text.fields().clone();
    if text.get("model_type").is_none_or(|name| *name == model_type) {
        text.insert("model_type".into(), format!("{model_type}_text").into());
    }
    let vision = json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "temporal_patch_size": 2,
        "spatial_merge_size": 2, "out_hidden_size": 3584, "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24], "rope_theta": 10000,
    });
    let config = config.with_fields(json!({"text_config": text}));
    with_defaults(&config, top_level, json!({"tie_word_embeddings": false}), vision)
}

/// Ternary Bonsai 2 is Qwen3.5 but for how its weights are stored, which `Weights` undoes.
pub(super) fn pack_defaults(config: &Config) -> Result<Config> {
    defaults(&config.with_fields(json!({"model_type": "qwen3_5"})))
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let vision = config.section("vision_config")?;
    let merge = vision.count("spatial_merge_size")?;
    preprocessor.only("merge_size", merge)?;
    let tiling = WithinArea {
        side: token_side(&vision, merge, preprocessor)?,
        least: pixel_bound(preprocessor, ["min_pixels", "shortest_edge"], 56 * 56)?,
        most: pixel_bound(preprocessor, ["max_pixels", "longest_edge"], 28 * 28 * 1280)?,
        start: token(config, "vision_start_token_id", token_name)?,
        end: token(config, "vision_end_token_id", token_name)?,
    };
    if tiling.least > MAX_PIXELS as f64 {
        return Err(preprocessor.invalid("size", "would enlarge every image past 100 megapixels"));
    }
    let placeholder = token(config, "image_token_id", token_name)?;
    let marker = format!("{}{placeholder}{}", tiling.start, tiling.end);
    ImageProcessor::new(&with_clip_defaults(preprocessor), &marker, &placeholder, tiling)
}

/// A bound on an image's pixels, from `key` or else from `size`. Despite its name, an `edge` in
/// `size` counts the pixels of the whole image.
fn pixel_bound(preprocessor: &Config, [key, edge]: [&str; 2], default: i32) -> Result<f64> {
    let mut bound = preprocessor.maybe(key, Config::length)?;
    if let (None, Some(size)) = (bound, preprocessor.maybe("size", Config::section)?) {
        bound = size.with_alias(edge, key).maybe(edge, Config::length)?;
    }
    Ok(bound.unwrap_or(default).into())
}

/// Rounds each side to the nearest whole number of tokens, and rescales an image that would have
/// too few pixels or too many.
struct WithinArea {
    side: u32,
    least: f64,
    most: f64,
    start: String,
    end: String,
}

impl WithinArea {
    fn grid(&self, height: f64, width: f64) -> Grid {
        let side = f64::from(self.side);
        let edges = [height, width];
        let mut counts = edges.map(|edge| (edge / side).round_ties_even());
        let pixels = counts[0] * counts[1] * side * side;
        if pixels > self.most {
            let excess = (height * width / self.most).sqrt();
            counts = edges.map(|edge| (edge / excess / side).floor().max(1.0));
        } else if pixels < self.least {
            let shortfall = (self.least / (height * width)).sqrt();
            counts = edges.map(|edge| (edge * shortfall / side).ceil());
        }
        Grid { rows: counts[0] as usize, columns: counts[1] as usize }
    }
}

impl Tiling for WithinArea {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let width = f64::from(image.width());
        let height = f64::from(image.height());
        if width.max(height) > MAX_ASPECT_RATIO * width.min(height) {
            return Err(Error::input(format!(
                "an image has {width} × {height} pixels, but this model takes none with one side \
                 more than {MAX_ASPECT_RATIO} times the other"
            )));
        }
        let grid = self.grid(height, width).within_tiles(expansion.max_tiles());
        let picture = grid.fill(image, self.side, expansion.resampler())?;
        expansion.text += &self.start;
        expansion.add_grid(picture, grid);
        expansion.text += &self.end;
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let mut vision =
        config.section("vision_config")?.with_alias("num_attention_heads", "num_heads");
    if config.model_type()?.starts_with("qwen3_5") {
        vision = vision.with_fields(json!({"deepstack_visual_indexes": []}));
    }
    let place = weights.find(&["model.visual", "vision_tower", "visual"], "pos_embed.weight");
    Ok(Box::new(QwenTower::load(&vision, &weights.at(place))?))
}

impl Encoder for QwenTower {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        self.forward(pixels)
    }
}
