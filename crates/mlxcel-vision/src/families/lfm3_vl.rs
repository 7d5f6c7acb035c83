//! LFM3-VL: the whole image at the size that Qwen2-VL gives it, with its tokens in a plain row.

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::layers::Norm;
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::{Expansion, ImageProcessor, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, token, with_defaults, with_outer_tying};
use super::lfm2_vl::{load_projector, projector_weights};
use super::llava::with_clip_defaults;
use super::qwen3_vl::WithinArea;
use crate::encoder::Encoder;
use crate::towers::lfm3::Lfm3Tower;
use crate::towers::{Projector, squares};

/// The epsilon of the projector's norm, which no config states.
const EPSILON: f32 = 1e-6;

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let top_level = json!({
        "image_token_id": 125030, "projector_hidden_size": 4096, "projector_hidden_act": "gelu",
        "projector_bias": true,
    });
    let text = json!({"model_type": "lfm3", "hidden_size": 2048});
    let vision = json!({
        "hidden_size": 1024, "intermediate_size": 2560, "num_hidden_layers": 14,
        "num_attention_heads": 16, "num_key_value_heads": 8, "conv_kernel_size": 3,
        "patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "norm_eps": 1e-5,
        "rope_theta": 1e6,
    });
    with_outer_tying(&with_defaults(config, top_level, text, vision)?)
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let tiling = InARow(WithinArea::read(&config.section("vision_config")?, preprocessor)?);
    let marker = token(config, "image_token_id", token_name)?;
    ImageProcessor::new(&with_clip_defaults(preprocessor), &marker, &marker, tiling)
}

/// The text model has one axis of positions, so it is not told of the grid.
struct InARow(WithinArea);

impl Tiling for InARow {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let (picture, grid) = self.0.resize(image, expansion)?;
        expansion.add_tile(picture, grid.tokens());
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let vision = config.section("vision_config")?;
    let place = weights.find(&["model.vision_tower", "vision_tower"], "embedding_norm.weight");
    let tower = Lfm3Tower::load(&vision, &weights.at(place))?;
    let width = vision.size("hidden_size")?;
    let merge = vision.count("spatial_merge_size")?;
    let weights = projector_weights(weights);
    Ok(Box::new(Lfm3Vl {
        tower,
        merge,
        norm: Norm::layer(&weights.at("layer_norm"), width, EPSILON, true)?,
        projector: load_projector(config, &weights, width.saturating_mul(merge * merge))?,
    }))
}

struct Lfm3Vl {
    tower: Lfm3Tower,
    merge: i32,
    norm: Norm,
    projector: Projector,
}

impl Encoder for Lfm3Vl {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let features = self.norm.forward(&self.tower.forward(pixels)?)?;
        self.projector.forward(&squares(&features, self.merge)?)
    }
}
