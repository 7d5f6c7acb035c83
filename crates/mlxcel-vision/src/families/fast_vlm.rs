//! FastVLM, in transformers' layout (`fast_vlm`) and in Apple's (`llava_qwen2`).

use mlx_rs::Array;
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::{ImageProcessor, TileGroup};
use serde_json::{Map, Value, json};

use super::config::{TokenNames, with_defaults};
use super::llava::{self, CentreCrop};
use crate::encoder::Encoder;
use crate::towers::{FastVit, Projector};

pub(super) fn defaults(config: &Config) -> Result<Config> {
    config.only("vision_feature_layer", -1)?;
    config.only("vision_feature_select_strategy", "full")?;
    let mut text = Map::new();
    if config.model_type()? == "llava_qwen2" {
        config.only("mm_projector_type", "mlp2x_gelu")?;
        config.only("mm_use_im_start_end", false)?;
        // Every LLaVA on Qwen2 has this model type, whatever its tower.
        if config
            .optional::<String>("mm_vision_tower")?
            .is_some_and(|name| !name.contains("mobileclip"))
        {
            return Err(config.unsupported("mm_vision_tower"));
        }
        text = config.fields().clone();
    }
    text.insert("model_type".into(), "qwen2".into());
    text.entry("hidden_size").or_insert(4096.into());
    let top_level = json!({"projector_hidden_act": "gelu", "multimodal_projector_bias": true});
    let config = with_defaults(config, top_level, text.into(), json!({}))?;
    let mut text: Value = config.get("text_config")?;
    if text["model_type"] == "llava_qwen2" {
        text["model_type"] = "qwen2".into();
    }
    Ok(config.with_fields(json!({"text_config": text})))
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let pads = match config.optional::<String>("image_aspect_ratio")?.as_deref() {
        Some("pad") => true,
        None | Some("square") => false,
        Some(_) => return Err(config.unsupported("image_aspect_ratio")),
    };
    let preprocessor = preprocessor
        .with_defaults(json!({"resample": 3, "image_mean": 0, "image_std": 1, "crop_size": 1024}));
    let preprocessor =
        if pads { preprocessor.with_fields(json!({"do_pad": true})) } else { preprocessor };
    let side = preprocessor
        .count("crop_size")
        .or_else(|_| preprocessor.section("crop_size")?.count("height"))?;
    let tokens = (side as u32).div_ceil(FastVit::PATCH as u32).pow(2) as i32;
    // Apple's config gives the placeholder the id −200, which no tokenizer has.
    let id = config.optional::<i64>("image_token_id")?.and_then(|id| u32::try_from(id).ok());
    let marker = id.and_then(token_name).unwrap_or("<image>".into());
    ImageProcessor::new(
        &preprocessor,
        &marker,
        &marker,
        CentreCrop::read(&preprocessor, side, tokens)?,
    )
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let tower = FastVit::load(&config.section("vision_config")?, weights)?;
    Ok(Box::new(FastVlm { projector: llava::projector(config, weights, tower.width)?, tower }))
}

struct FastVlm {
    tower: FastVit,
    projector: Projector,
}

impl Encoder for FastVlm {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        self.projector.forward(&self.tower.forward(pixels)?)
    }
}
