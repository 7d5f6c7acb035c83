//! Gemma 3: SigLIP, pooled to a few tokens that attend bidirectionally.

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::layers::{Linear, NO_LORA, Norm};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::{Expansion, ImageProcessor, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, check_square, text_width, token, with_defaults};
use crate::encoder::Encoder;
use crate::towers::{TowerShape, Vit};

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let config = config
        .clone()
        .with_alias("boi_token_id", "boi_token_index")
        .with_alias("eoi_token_id", "eoi_token_index");
    let top_level = json!({"mm_tokens_per_image": 256, "boi_token_id": 255999, "eoi_token_id": 256000,
        "image_token_id": 262144});
    with_defaults(
        &config,
        top_level,
        json!({"model_type": "gemma3_text", "hidden_size": 2304}),
        json!({"model_type": "siglip_vision_model"}),
    )
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let side = TowerShape::read(&Vit::with_defaults(&config.section("vision_config")?)?)?.side;
    check_square(preprocessor, "size", side)?;
    preprocessor.only("do_pan_and_scan", false)?;
    let preprocessor =
        preprocessor.with_defaults(json!({"resample": 2, "image_mean": 0.5, "image_std": 0.5}));
    let (start, end) =
        (token(config, "boi_token_id", token_name)?, token(config, "eoi_token_id", token_name)?);
    let tiling = Squashed {
        side: side as u32,
        tokens: config.count("mm_tokens_per_image")? as usize,
        start: start.clone(),
        end,
    };
    ImageProcessor::new(
        &preprocessor,
        &start,
        &token(config, "image_token_id", token_name)?,
        tiling,
    )
}

/// Squashes the whole image into one square tile.
struct Squashed {
    side: u32,
    tokens: usize,
    start: String,
    end: String,
}

impl Tiling for Squashed {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        expansion.text += &format!("\n\n{}", self.start);
        expansion
            .add_tile(expansion.resampler().resize(image, (self.side, self.side))?, self.tokens);
        expansion.text += &format!("{}\n\n", self.end);
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let vision = Vit::with_defaults(&config.section("vision_config")?)?;
    let tower = Vit::load(&vision, weights, None)?;
    let tokens = config.count("mm_tokens_per_image")?;
    let width = tower.shape.width;
    let pooled = tokens.isqrt();
    if pooled * pooled != tokens || tower.shape.grid() % pooled != 0 {
        return Err(config.invalid(
            "mm_tokens_per_image",
            format!("is {tokens}, which the tower's patches cannot be pooled to"),
        ));
    }
    const MATRIX: &str = "mm_input_projection_weight";
    let weights =
        weights.at(weights.find(&["multi_modal_projector", "model.multi_modal_projector"], MATRIX));
    Ok(Box::new(Gemma3 {
        tower,
        pooled,
        norm: Norm::rms_plus_one(
            &weights.at("mm_soft_emb_norm"),
            width,
            vision.positive("layer_norm_eps")?,
            1.0,
        )?,
        projection: Linear::from_floats(
            weights.tensor(MATRIX, &[width, text_width(config)?])?.swap_axes(0, 1)?,
            None,
            &weights,
        )?,
    }))
}

struct Gemma3 {
    tower: Vit,
    /// Tokens along a side of the image, after pooling.
    pooled: i32,
    norm: Norm,
    projection: Linear,
}

impl Encoder for Gemma3 {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let pooled = self.pooled;
        let size = self.tower.shape.grid() / self.pooled;
        let means = self
            .tower
            .forward(pixels)?
            .reshape(&[pooled, size, pooled, size, -1])?
            .mean_axes(&[1, 3], false)?;
        self.projection
            .forward(&self.norm.forward(&means.reshape(&[1, pooled * pooled, -1])?)?, NO_LORA)
    }

    fn is_bidirectional(&self) -> bool {
        true
    }
}
