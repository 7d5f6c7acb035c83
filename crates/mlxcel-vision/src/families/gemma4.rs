//! Gemma 4: the whole image within a budget of tokens. The unified models have a linear patch
//! embedding in place of a tower.

use image::RgbImage;
use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::cast;
use mlxcel_core::layers::{Linear, NO_LORA, Norm};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::{Expansion, Grid, ImageProcessor, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, text_width, token, token_side, with_defaults};
use crate::encoder::Encoder;
use crate::towers::{Gemma4Tower, grid_positions, patch_grid, squares};

pub(super) const UNIFIED: &str = "gemma4_unified";

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let model_type = config.model_type()?;
    let top_level = json!({
    "boi_token_id": 255999, "eoi_token_id": 258882, "image_token_id": 258880,
     "video_token_id": 258884, "audio_token_id": 258881,
    });
    let text = json!({
        "model_type": format!("{model_type}_text"), "hidden_size": 2304,
        "use_bidirectional_attention": (model_type == UNIFIED).then_some("vision"),
    });
    let vision = json!({
        "patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6,
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
        "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "rope_theta": 100,
        "hidden_activation": "gelu_pytorch_tanh", "position_embedding_size": 10240,
        "mm_embed_dim": 3840, "mm_posemb_size": 1120,
    });
    with_defaults(config, top_level, text, vision)
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let preprocessor = with_pixel_defaults(preprocessor, 280);
    let tiling = WithinBudget::read(config, &preprocessor, token_name)?;
    let placeholder = token(config, "image_token_id", token_name)?;
    ImageProcessor::new(&preprocessor, &placeholder, &placeholder, tiling)
}

/// `preprocessor` with the defaults that images and video share, and so many `tokens` a picture.
pub(super) fn with_pixel_defaults(preprocessor: &Config, tokens: i32) -> Config {
    preprocessor.with_defaults(
        json!({"resample": 3, "image_mean": 0.0, "image_std": 1.0, "max_soft_tokens": tokens}),
    )
}

/// Resizes an image to the largest grid with its aspect ratio and at most `tokens`.
pub(super) struct WithinBudget {
    pub side: u32,
    tokens: usize,
    pub start: String,
    pub end: String,
}

impl WithinBudget {
    pub fn read(config: &Config, preprocessor: &Config, token_name: TokenNames) -> Result<Self> {
        let vision = config.section("vision_config")?;
        let pool = vision.count("pooling_kernel_size")?;
        preprocessor.only("pooling_kernel_size", pool)?;
        Ok(Self {
            side: token_side(&vision, pool, preprocessor)?,
            tokens: preprocessor.count("max_soft_tokens")? as usize,
            start: token(config, "boi_token_id", token_name)?,
            end: token(config, "eoi_token_id", token_name)?,
        })
    }

    pub fn grid(&self, height: u32, width: u32) -> Grid {
        let side = f64::from(self.side);
        let scale =
            (self.tokens as f64 * side * side / (f64::from(height) * f64::from(width))).sqrt();
        let strip = |long: u32, short: u32| ((long / short) as usize).clamp(1, self.tokens);
        match [height, width].map(|edge| (scale * f64::from(edge) / side) as usize) {
            [0, _] => Grid { rows: 1, columns: strip(width, height) },
            [_, 0] => Grid { rows: strip(height, width), columns: 1 },
            [rows, columns] => Grid { rows, columns },
        }
    }
}

impl Tiling for WithinBudget {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let grid = self.grid(image.height(), image.width()).within_tiles(expansion.max_tiles());
        expansion.text += &self.start;
        expansion.add_tile(grid.fill(image, self.side, expansion.resampler())?, grid.tokens());
        expansion.text += &self.end;
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let vision = &config.section("vision_config")?;
    let weights = beside(weights, "embed_vision");
    let (tower, width) = if config.model_type()? == UNIFIED {
        let embedder = PatchEmbedder::load(vision, &weights.at("vision_embedder"))?;
        (Tower::Unified(embedder), vision.size("mm_embed_dim")?)
    } else {
        let tower = Gemma4Tower::load(vision, &weights.at("vision_tower"))?;
        (Tower::Transformer(tower), vision.size("hidden_size")?)
    };
    let bidirectional =
        config.section("text_config")?.optional::<String>("use_bidirectional_attention")?;
    Ok(Box::new(Gemma4 {
        tower,
        embedder: Embedder::load(config, vision, &weights.at("embed_vision"), width)?,
        is_bidirectional: bidirectional.is_some(),
    }))
}

/// The parent of the module `embedder` and of its tower, which is `model` in transformers' layout.
pub(super) fn beside(weights: &Weights, embedder: &str) -> Weights {
    let nested = weights.at("model");
    if Embedder::is_in(&nested.at(embedder)) { nested } else { weights.clone() }
}

/// Maps a tower's features into the text model's embedding space.
pub(super) struct Embedder {
    norm: Norm,
    projection: Linear,
    dtype: Dtype,
}

impl Embedder {
    pub fn is_in(weights: &Weights) -> bool {
        weights.has("embedding_projection.weight")
    }

    /// `tower` is the config of a tower whose features have this `width`.
    pub fn load(config: &Config, tower: &Config, weights: &Weights, width: i32) -> Result<Self> {
        let projection = weights.at("embedding_projection");
        Ok(Self {
            norm: Norm::weightless(weights, tower.positive("rms_norm_eps")?),
            projection: Linear::load(&projection, width, text_width(config)?, false)?,
            dtype: weights.dtype(),
        })
    }

    pub fn forward(&self, features: &Array) -> Result<Array> {
        self.projection.forward(&cast(&self.norm.forward(features)?, self.dtype)?, NO_LORA)
    }
}

struct Gemma4 {
    tower: Tower,
    embedder: Embedder,
    is_bidirectional: bool,
}

enum Tower {
    Transformer(Gemma4Tower),
    Unified(PatchEmbedder),
}

impl Encoder for Gemma4 {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let features = match &self.tower {
            Tower::Transformer(tower) => tower.forward(pixels)?,
            Tower::Unified(embedder) => embedder.forward(pixels)?,
        };
        self.embedder.forward(&features)
    }

    fn is_bidirectional(&self) -> bool {
        self.is_bidirectional
    }
}

/// The patch embedding that the unified models have in place of a tower.
struct PatchEmbedder {
    side: i32,
    pixel_norm: Norm,
    projection: Linear,
    patch_norm: Norm,
    /// Position embeddings, `[2, positions, width]`: a table for columns, and one for rows.
    positions: Array,
    last_norm: Norm,
}

impl PatchEmbedder {
    /// The norms' epsilon is fixed, whatever the config says.
    const EPSILON: f32 = 1e-5;

    fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let side = config.count("patch_size")? * config.count("pooling_kernel_size")?;
        let values = side.saturating_mul(side).saturating_mul(3);
        let width = config.size("mm_embed_dim")?;
        let norm = |name: &str, width| Norm::layer(&weights.at(name), width, Self::EPSILON, true);
        let table = [config.size("mm_posemb_size")?, 2, width];
        Ok(Self {
            side,
            pixel_norm: norm("patch_ln1", values)?,
            projection: Linear::load(&weights.at("patch_dense"), values, width, true)?,
            patch_norm: norm("patch_ln2", width)?,
            positions: weights.tensor("pos_embedding", &table)?.swap_axes(0, 1)?,
            last_norm: norm("pos_norm", width)?,
        })
    }

    fn forward(&self, pixels: &Array) -> Result<Array> {
        let patches = self.pixel_norm.forward(&squares(pixels, self.side)?)?;
        let patches = self.patch_norm.forward(&self.projection.forward(&patches, NO_LORA)?)?;
        let positions = grid_positions(&self.positions, patch_grid(pixels, self.side))?;
        self.last_norm.forward(&patches.add(positions)?)
    }
}
