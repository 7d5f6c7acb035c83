//! Qwen2-VL and Qwen2.5-VL, which take images as Qwen3-VL does, through earlier towers.

use mlx_rs::Array;
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::TileGroup;
use serde_json::json;

use super::config::with_defaults;
pub(super) use super::qwen3_vl::processor;
use super::qwen3_vl::{tower_of, with_text_section};
use crate::encoder::Encoder;
use crate::towers::qwen2::Qwen2Tower;

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let top_level = json!({
        "vision_start_token_id": 151652, "vision_end_token_id": 151653, "image_token_id": 151655,
        "video_token_id": 151656,
    });
    // Each generation reads its own fields of these.
    let vision = json!({
        "depth": 32, "hidden_size": 3584, "num_heads": 16, "patch_size": 14,
        "temporal_patch_size": 2, "spatial_merge_size": 2, "rope_theta": 10000,
        "hidden_act": if is_first(config)? { "quick_gelu" } else { "silu" },
        "embed_dim": 1280, "mlp_ratio": 4,
        "intermediate_size": 3420, "out_hidden_size": 3584, "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 4,
    });
    with_defaults(&with_text_section(config)?, top_level, json!({}), vision)
}

pub(super) fn is_first(config: &Config) -> Result<bool> {
    Ok(config.model_type()? == "qwen2_vl")
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let (vision, weights) = tower_of(config, weights)?;
    let load = if is_first(config)? { Qwen2Tower::load_qwen2 } else { Qwen2Tower::load_qwen2_5 };
    Ok(Box::new(load(&vision, &weights)?))
}

impl Encoder for Qwen2Tower {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        self.forward(pixels)
    }
}
