//! Qwen3-VL and its successors: the whole image at its own size, with its tokens on a grid of
//! positions.

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::{Config, Error, Result, Weights};
use mlxcel_image::pixels::Size;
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
    let [start, end, image, video] = if is_qwen3_vl(config)? {
        [151652, 151653, 151655, 151656]
    } else {
        [248053, 248054, 248056, 248057]
    };
    let top_level = json!({
        "vision_start_token_id": start, "vision_end_token_id": end, "image_token_id": image,
        "video_token_id": video,
    });
    let output = if matches!(model_type.as_str(), "qwen4" | "qwen4_moe") { 2048 } else { 3584 };
    let vision = json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "temporal_patch_size": 2,
        "spatial_merge_size": 2, "out_hidden_size": output, "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24], "rope_theta": 10000,
    });
    let text = json!({"tie_word_embeddings": false});
    with_defaults(&with_text_section(config)?, top_level, text, vision)
}

/// Whether the model is Qwen3-VL itself. Its successors have other tokens, and no DeepStack.
fn is_qwen3_vl(config: &Config) -> Result<bool> {
    Ok(config.model_type()?.starts_with("qwen3_vl"))
}

/// `config` with a `text_config`, whose type is the model's with `_text` unless it states another.
/// Early configs and text-only conversions have the text model's fields at the top level.
pub(super) fn with_text_section(config: &Config) -> Result<Config> {
    let model_type = config.model_type()?;
    let text = config.maybe("text_config", Config::section)?.unwrap_or_else(|| config.clone());
    let mut text = text.fields().clone();
    if text.get("model_type").is_none_or(|name| *name == model_type) {
        text.insert("model_type".into(), format!("{model_type}_text").into());
    }
    Ok(config.with_fields(json!({"text_config": text})))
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
    let tiling = WithinArea::read(&config.section("vision_config")?, preprocessor)?;
    let tags = ["vision_start_token_id", "vision_end_token_id"];
    tagged_processor(config, preprocessor, token_name, tags, tiling)
}

/// The processor of a family whose template writes an image's token between two others. The config
/// has their ids under `keys`.
pub(super) fn tagged_processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
    keys: [&str; 2],
    tiling: impl Tiling + 'static,
) -> Result<ImageProcessor> {
    let tags = [token(config, keys[0], token_name)?, token(config, keys[1], token_name)?];
    let placeholder = token(config, "image_token_id", token_name)?;
    let marker = tags.join(&placeholder);
    let tiling = Tagged { tags, tiling };
    ImageProcessor::new(&with_clip_defaults(preprocessor), &marker, &placeholder, tiling)
}

/// Puts another tiling's tokens between two tags.
pub(super) struct Tagged<T> {
    pub tags: [String; 2],
    pub tiling: T,
}

impl<T: Tiling> Tiling for Tagged<T> {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        expansion.text += &self.tags[0];
        self.tiling.expand(image, expansion)?;
        expansion.text += &self.tags[1];
        Ok(())
    }
}

/// The least and the most pixels of an image, from fields of their own or else from `size`. Despite
/// its name, an `edge` in `size` counts the pixels of the whole image.
pub(super) fn pixel_bounds(preprocessor: &Config, [least, most]: [i32; 2]) -> Result<[f64; 2]> {
    let bound = |key, edge, default| -> Result<f64> {
        let mut bound = preprocessor.maybe(key, Config::length)?;
        if let (None, Some(size)) = (bound, preprocessor.maybe("size", Config::section)?) {
            bound = size.with_alias(edge, key).maybe(edge, Config::length)?;
        }
        Ok(f64::from(bound.unwrap_or(default)))
    };
    Ok([bound("min_pixels", "shortest_edge", least)?, bound("max_pixels", "longest_edge", most)?])
}

/// Rounds each side to the nearest whole number of tokens, and rescales an image that would have
/// too few pixels or too many.
#[derive(Clone, Copy)]
pub(super) struct WithinArea {
    pub side: u32,
    /// The least and the most pixels.
    pub bounds: [f64; 2],
    /// Whether an image that is narrower than a token is first enlarged to one.
    enlarges_slivers: bool,
}

impl WithinArea {
    /// Reads the settings of Qwen's image processor.
    pub fn read(vision: &Config, preprocessor: &Config) -> Result<Self> {
        let bounds = pixel_bounds(preprocessor, [56 * 56, 28 * 28 * 1280])?;
        Self::new(merged_side(vision, preprocessor)?, bounds, preprocessor)
    }

    /// `side` is a token's, and `bounds` are the least and the most pixels.
    pub fn new(side: u32, bounds: [f64; 2], preprocessor: &Config) -> Result<Self> {
        if bounds[0] > MAX_PIXELS as f64 {
            return Err(
                preprocessor.invalid("size", "would enlarge every image past 100 megapixels")
            );
        }
        Ok(Self { side, bounds, enlarges_slivers: false })
    }

    pub fn enlarging_slivers(self) -> Self {
        Self { enlarges_slivers: true, ..self }
    }

    /// `image` at whole tokens, and the grid of those.
    pub fn resize(&self, image: &RgbImage, expansion: &Expansion) -> Result<(RgbImage, Grid)> {
        let grid = self.grid(image.dimensions(), 1)?.within_tiles(expansion.max_tiles());
        Ok((grid.fill(image, self.side, expansion.resampler())?, grid))
    }

    /// The grid of each of so many `frames` of `size`, which share the bounds.
    pub fn grid(&self, mut size: Size, frames: usize) -> Result<Grid> {
        let (width, height) = size;
        let shorter = f64::from(width.min(height));
        if f64::from(width.max(height)) > MAX_ASPECT_RATIO * shorter {
            return Err(Error::input(format!(
                "an image has {width} × {height} pixels, but this model takes none with one side \
                 more than {MAX_ASPECT_RATIO} times the other"
            )));
        }
        if self.enlarges_slivers {
            let scale = (f64::from(self.side) / shorter).max(1.0);
            size = [width, height].map(|edge| (f64::from(edge) * scale) as u32).into();
        }
        Ok(Grid::nearest(size, self.side).within_volume(size, frames, self.side, self.bounds))
    }
}

impl Tiling for WithinArea {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let (picture, grid) = self.resize(image, expansion)?;
        expansion.add_grid(picture, grid);
        Ok(())
    }
}

/// The side of a token in pixels, on which the tower and the preprocessor must agree.
pub(super) fn merged_side(vision: &Config, preprocessor: &Config) -> Result<u32> {
    let merge = vision.count("spatial_merge_size")?;
    preprocessor.only("merge_size", merge)?;
    token_side(vision, merge, preprocessor)
}

/// The config and the weights of a tower that is named as Qwen's are.
pub(super) fn tower_of(config: &Config, weights: &Weights) -> Result<(Config, Weights)> {
    const PLACES: [&str; 4] = ["model.visual", "vision_tower", "visual", "model.vision_tower"];
    let vision = config.section("vision_config")?.with_alias("num_attention_heads", "num_heads");
    Ok((vision, weights.at(weights.find(&PLACES, "patch_embed.proj.weight"))))
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let (mut vision, weights) = tower_of(config, weights)?;
    if !is_qwen3_vl(config)? {
        vision = vision.with_fields(json!({"deepstack_visual_indexes": []}));
    }
    Ok(Box::new(QwenTower::load(&vision, &weights)?))
}

impl Encoder for QwenTower {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        self.forward(pixels)
    }
}
