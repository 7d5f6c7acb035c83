//! LLaVA 1.5: an inner layer of CLIP, projected into the text model's embedding space.

use std::borrow::Cow;

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::backend::ops::narrow;
use mlxcel_core::layers::named_activation;
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::pixels::{pad, per_channel};
use mlxcel_image::{Expansion, ImageProcessor, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, check_square, text_width, token, with_defaults};
use crate::encoder::Encoder;
use crate::towers::{Projector, TowerShape, Vit};

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let top_level = json!({
        "image_token_id": 32000, "projector_hidden_act": "gelu", "multimodal_projector_bias": true,
        "vision_feature_layer": -2, "vision_feature_select_strategy": "default",
    });
    let vision = match config.raw("vision_config") {
        Some(_) => json!({"model_type": "clip_vision_model"}),
        None => json!({
            "model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096,
            "num_hidden_layers": 24, "num_attention_heads": 16, "image_size": 336, "patch_size": 14,
        }),
    };
    with_defaults(config, top_level, json!({"model_type": "llama", "hidden_size": 4096}), vision)
}

pub(super) fn tower_config(config: &Config) -> Result<Config> {
    Vit::with_defaults(&config.section("vision_config")?)
}

pub(super) fn with_clip_defaults(preprocessor: &Config) -> Config {
    preprocessor.with_defaults(json!({
        "resample": 3, "do_center_crop": true,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }))
}

/// Whether the tower's first output, which is CLIP's class token, is dropped.
fn drops_first(config: &Config) -> Result<bool> {
    match config.get::<String>("vision_feature_select_strategy")?.as_str() {
        "default" => Ok(true),
        "full" => Ok(false),
        _ => Err(config.unsupported("vision_feature_select_strategy")),
    }
}

pub(super) fn tokens_per_tile(config: &Config) -> Result<i32> {
    let tower = tower_config(config)?;
    Ok(TowerShape::read(&tower)?.grid().pow(2) + i32::from(Vit::has_class_token(&tower)?)
        - i32::from(drops_first(config)?))
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let preprocessor = with_clip_defaults(preprocessor);
    let marker = token(config, "image_token_id", token_name)?;
    let side = TowerShape::read(&tower_config(config)?)?.side;
    ImageProcessor::new(
        &preprocessor,
        &marker,
        &marker,
        CentreCrop::read(&preprocessor, side, tokens_per_tile(config)?)?,
    )
}

/// One tile from the middle of the image.
pub(super) struct CentreCrop {
    side: u32,
    /// What the shorter edge is resized to, or `None` to squash the image into the tile.
    shortest_edge: Option<u32>,
    /// If set, the image is first padded to a square in this colour, so that nothing is cropped.
    padding: Option<[u8; 3]>,
    tokens: usize,
}

impl CentreCrop {
    pub fn read(preprocessor: &Config, side: i32, tokens: i32) -> Result<Self> {
        check_square(preprocessor, "crop_size", side)?;
        let shortest_edge = match preprocessor.raw("size") {
            None => Some(side),
            Some(size) if size.is_number() => Some(preprocessor.count("size")?),
            Some(_) => preprocessor.section("size")?.maybe("shortest_edge", Config::count)?,
        };
        match shortest_edge {
            Some(edge) if edge < side => return Err(preprocessor.unsupported("size")),
            Some(_) => preprocessor.only("do_center_crop", true)?,
            None => check_square(preprocessor, "size", side)?,
        }
        let mean = per_channel(preprocessor, "image_mean")?.map(|mean| (mean * 255.0) as u8);
        Ok(Self {
            side: side as u32,
            shortest_edge: shortest_edge.map(|edge| edge as u32),
            padding: preprocessor.flag("do_pad")?.then_some(mean),
            tokens: tokens as usize,
        })
    }
}

impl Tiling for CentreCrop {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        /// A longer image is shrunk before it is padded, which would otherwise take a great deal of
        /// memory.
        const LONGEST_PADDED: u32 = 8192;
        let resampler = expansion.resampler();
        let mut picture = Cow::Borrowed(image);
        let scaled = |edge: u32, to: u32, from: u32| {
            (u64::from(edge) * u64::from(to) / u64::from(from)).clamp(1, u32::MAX.into()) as u32
        };
        if let Some(colour) = self.padding {
            let longest = picture.width().max(picture.height());
            let side = longest.min(LONGEST_PADDED);
            let size =
                (scaled(picture.width(), side, longest), scaled(picture.height(), side, longest));
            let corner = ((side - size.0) / 2, (side - size.1) / 2);
            picture =
                Cow::Owned(pad(&resampler.resize(&picture, size)?, (side, side), corner, colour));
        }
        let (width, height) = picture.dimensions();
        let tile = (self.side, self.side);
        let size = self.shortest_edge.map_or(tile, |edge| {
            (scaled(width, edge, width.min(height)), scaled(height, edge, width.min(height)))
        });
        expansion.add_tile(resampler.resize_and_crop(&picture, size, tile)?, self.tokens);
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    Ok(Box::new(Llava::load(config, weights)?))
}

pub(super) struct Llava {
    pub tower: Vit,
    drops_first: bool,
    projector: Projector,
}

impl Llava {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        const KEY: &str = "vision_feature_layer";
        let tower = tower_config(config)?;
        let TowerShape { width, layers, .. } = TowerShape::read(&tower)?;
        let indices: Vec<i32> =
            config.get(KEY).map(|one| vec![one]).or_else(|_| config.get(KEY))?;
        if !(1..=64).contains(&indices.len())
            || indices.iter().any(|index| !(-layers - 1..=layers).contains(index))
        {
            return Err(
                config.invalid(KEY, format!("is {indices:?}, but the tower has {layers} layers"))
            );
        }
        let taps = indices.iter().map(|index| index.rem_euclid(layers + 1) as usize).collect();
        Ok(Self {
            tower: Vit::load(&tower, weights, Some(taps))?,
            drops_first: drops_first(config)?,
            projector: projector(config, weights, width * indices.len() as i32)?,
        })
    }
}

pub(super) fn projector(config: &Config, weights: &Weights, inputs: i32) -> Result<Projector> {
    let places = [
        "multi_modal_projector",
        "model.multi_modal_projector",
        "model.mm_projector",
        "mm_projector",
    ];
    let numbered = weights.at(weights.find(&places, "0.weight"));
    let (weights, names) = match numbered.has("0.weight") {
        true => (numbered, ["0", "2"]),
        false => (weights.at(weights.find(&places, "linear_1.weight")), ["linear_1", "linear_2"]),
    };
    let width = text_width(config)?;
    let activation = named_activation(config, "projector_hidden_act")?;
    Projector::load(
        &weights,
        names,
        [inputs, width, width],
        activation,
        config.flag("multimodal_projector_bias")?,
    )
}

impl Encoder for Llava {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let features = self.tower.forward(pixels)?;
        self.projector.forward(&narrow(&features, 1, i32::from(self.drops_first)..features.dim(1))?)
    }
}
