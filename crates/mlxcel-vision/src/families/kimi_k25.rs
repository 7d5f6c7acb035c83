//! Kimi K2.5: the whole image, shrunk if it is large and padded with black to whole tokens.

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::layers::{Activation, Norm};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::pixels::{Size, pad};
use mlxcel_image::{Expansion, ImageProcessor, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, text_width, token, token_side, with_defaults, with_outer_tying};
use crate::encoder::Encoder;
use crate::towers::kimi::KimiTower;
use crate::towers::{Projector, squares};

/// transformers' names for the tower's fields, and those in the published config.
const ALIASES: [(&str, &str); 6] = [
    ("hidden_size", "vt_hidden_size"),
    ("intermediate_size", "vt_intermediate_size"),
    ("num_attention_heads", "vt_num_attention_heads"),
    ("num_hidden_layers", "vt_num_hidden_layers"),
    ("pos_emb_height", "init_pos_emb_height"),
    ("pos_emb_width", "init_pos_emb_width"),
];

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let config = with_defaults(
        &config.clone().with_alias("image_token_id", "media_placeholder_token_id"),
        json!({"image_token_id": 163605}),
        json!({"model_type": "deepseek_v3", "hidden_size": 7168}),
        json!({}),
    )?;
    let text = config.section("text_config")?;
    if text.model_type()? != "kimi_k2" {
        text.only("model_type", "deepseek_v3")?;
    }
    with_outer_tying(&config)
}

/// The tower's config, and how many patches along a side make one token.
fn tower_config(config: &Config) -> Result<(Config, i32)> {
    let stated = config.section("vision_config")?;
    let vision = ALIASES.iter().fold(stated, |vision, (key, alias)| vision.with_alias(key, alias));
    let vision = vision.with_defaults(json!({
        "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16,
        "num_hidden_layers": 27, "hidden_act": "gelu_pytorch_tanh", "patch_size": 14,
        "pos_emb_height": 64, "pos_emb_width": 64, "merge_kernel_size": [2, 2],
        "rope_theta": 10000, "projector_ln_eps": 1e-5,
    }));
    vision.only("pos_emb_type", "divided_fixed")?;
    vision.only("merge_type", "sd2_tpool")?;
    vision.only("mm_projector_type", "patchmerger")?;
    vision.only("projector_hidden_act", "gelu")?;
    match vision.get::<[i32; 2]>("merge_kernel_size")? {
        [down @ 1..=256, across] if down == across => Ok((vision, down)),
        _ => Err(vision.unsupported("merge_kernel_size")),
    }
}

/// `preprocessor` in transformers' spelling. The published one has its own, in `media_proc_cfg`.
fn respelt(preprocessor: &Config) -> Result<Config> {
    let published = preprocessor.maybe("media_proc_cfg", Config::section)?;
    let config = published.map_or(preprocessor.clone(), |published| {
        published.with_defaults(preprocessor.fields().clone().into())
    });
    for key in ["fixed_output_tokens", "transparent_bg_config"] {
        if config.raw(key).is_some() {
            return Err(config.unsupported(key));
        }
    }
    let longest = config.maybe("patch_limit_on_one_side", Config::size)?.unwrap_or(512);
    Ok(config
        .with_alias("max_patches", "in_patch_limit")
        .with_alias("merge_size", "merge_kernel_size")
        .with_defaults(json!({
            "resample": 3, "image_mean": 0.5, "image_std": 0.5, "max_patches": 16384,
            "size": {"max_height": longest, "max_width": longest},
        })))
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let (vision, merge) = tower_config(config)?;
    let preprocessor = respelt(preprocessor)?;
    preprocessor.only("merge_size", merge)?;
    let size = preprocessor.section("size")?;
    let longest = size.size("max_height")?;
    size.only("max_width", longest)?;
    let tiling = Padded {
        patch: vision.count("patch_size")? as u32,
        side: token_side(&vision, merge, &preprocessor)?,
        most: preprocessor.size("max_patches")?.into(),
        longest: longest.into(),
    };
    let marker = token(config, "image_token_id", token_name)?;
    ImageProcessor::new(&preprocessor, &marker, &marker, tiling)
}

struct Padded {
    /// The sides of a patch and of a token, in pixels.
    patch: u32,
    side: u32,
    /// The most patches in all, and along a side, before padding.
    most: f64,
    longest: f64,
}

impl Padded {
    fn shrunk(&self, (width, height): Size) -> Size {
        let patches = |edge: u32| f64::from((edge / self.patch).max(1));
        let by_area = (self.most / (patches(width) * patches(height))).sqrt();
        let by_edge = self.longest * f64::from(self.patch) / f64::from(width.max(height));
        let scaled = |edge: u32| ((f64::from(edge) * by_area.min(by_edge).min(1.0)) as u32).max(1);
        (scaled(width), scaled(height))
    }
}

impl Tiling for Padded {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let (picture, grid) =
            expansion.covered(image, self.shrunk(image.dimensions()), self.side)?;
        expansion.add_tile(pad(&picture, grid.size(self.side), (0, 0), [0; 3]), grid.tokens());
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let (vision, merge) = tower_config(config)?;
    let tower = KimiTower::load(&vision, &weights.at("vision_tower"))?;
    // transformers saves the projector's norm and its linear layers under different prefixes.
    let holding =
        |tensor| weights.at(weights.find(&["mm_projector", "model.mm_projector"], tensor));
    let (norm, linear) = (holding("pre_norm.weight").at("pre_norm"), holding("proj.0.weight"));
    let width = vision.size("hidden_size")?;
    let merged = width.saturating_mul(merge * merge);
    let widths = [merged, merged, text_width(config)?];
    let epsilon = match config.maybe("projection_layer_norm_eps", Config::positive)? {
        Some(epsilon) => epsilon,
        None => vision.positive("projector_ln_eps")?,
    };
    Ok(Box::new(Kimi {
        tower,
        merge,
        norm: Norm::layer(&norm, width, epsilon, true)?,
        projector: Projector::load(&linear, ["proj.0", "proj.2"], widths, Activation::Gelu, true)?,
    }))
}

struct Kimi {
    tower: KimiTower,
    merge: i32,
    norm: Norm,
    projector: Projector,
}

impl Encoder for Kimi {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let features = self.norm.forward(&self.tower.forward(pixels)?)?;
        self.projector.forward(&squares(&features, self.merge)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_preprocessor_is_read_by_its_own_names() {
        let published = |fixed: Option<u32>| {
            respelt(&Config::from_value(json!({"media_proc_cfg": {
                "in_patch_limit": 500, "patch_limit_on_one_side": 14, "merge_kernel_size": 3,
                "image_mean": 0.25, "fixed_output_tokens": fixed,
            }})))
        };
        let config = published(None).unwrap();
        assert_eq!(config.size("max_patches").unwrap(), 500);
        assert_eq!(config.size("merge_size").unwrap(), 3);
        assert_eq!(config.positive("image_mean").unwrap(), 0.25);
        assert_eq!(config.section("size").unwrap().size("max_height").unwrap(), 14);
        assert!(published(Some(64)).err().unwrap().to_string().contains("fixed_output_tokens"));
    }
}
