//! Inkling 2: the whole image as it is, padded to whole tokens.

use image::RgbImage;
use mlx_rs::{Array, ops};
use mlxcel_core::backend::ops::{cast, join};
use mlxcel_core::layers::named_activation;
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::{Backdrop, Expansion, ImageProcessor, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, check_square, text_width, token, token_side, with_defaults};
use crate::encoder::Encoder;
use crate::towers::inkling2::Inkling2Tower;
use crate::towers::{Projector, squares};

/// The value of padding on the scale of 0 to 255, so that no picture holds it.
const PADDING: f32 = -1.0;

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let text = json!({"model_type": "inkling2_loop_text", "hidden_size": 2304});
    with_defaults(config, json!({"image_token_id": 200054}), text, json!({}))
}

fn tower_config(config: &Config) -> Result<Config> {
    let vision = (config.section("vision_config")?)
        .with_alias("patch_size", "native_patch_size")
        .with_alias("spatial_merge_size", "adapter_merge_size")
        .with_defaults(json!({
            "hidden_size": 1024, "mlp_ratio": 4.0, "num_hidden_layers": 23,
            "num_attention_heads": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-5,
            "patch_size": 20, "spatial_merge_size": 2, "posemb_grid_size": 32, "rope_theta": 10000,
            "projection_hidden_dim": 4096,
        }));
    if vision.raw("intermediate_size").is_some() {
        return Ok(vision);
    }
    let hidden = f64::from(vision.size("hidden_size")?) * vision.get::<f64>("mlp_ratio")?;
    Ok(vision.with_fields(json!({"intermediate_size": hidden as i64})))
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let vision = tower_config(config)?;
    let side = token_side(&vision, vision.count("spatial_merge_size")?, preprocessor)?;
    check_square(preprocessor, "size", side as i32)?;
    // Only a limit on tiles makes this family resize, so the filter is not the checkpoint's choice.
    let preprocessor = preprocessor
        .with_fields(json!({"resample": 3}))
        .with_defaults(json!({"image_mean": 0.5, "image_std": 0.5}));
    let marker = token(config, "image_token_id", token_name)?;
    Ok(ImageProcessor::new(&preprocessor, &marker, &marker, AsItIs { side })?
        .with_backdrop(Backdrop::Checkerboard))
}

/// Leaves the padding to the encoder, since its value does not fit in a byte.
struct AsItIs {
    side: u32,
}

impl Tiling for AsItIs {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let (picture, grid) = expansion.covered(image, image.dimensions(), self.side)?;
        expansion.add_tile(picture, grid.tokens());
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let vision = tower_config(config)?;
    let weights = weights.at(weights.find(&["model.visual", "vision_tower"], "proj_in.weight"));
    let merge = vision.count("spatial_merge_size")?;
    let merged = vision.size("hidden_size")?.saturating_mul(merge * merge);
    let projector = Projector::load(
        &weights,
        ["proj_in", "proj_out"],
        [merged, vision.size("projection_hidden_dim")?, text_width(config)?],
        named_activation(&vision, "hidden_act")?,
        vision.flag("projector_bias")?,
    )?;
    let side = merge * vision.count("patch_size")?;
    Ok(Box::new(Inkling2 {
        tower: Inkling2Tower::load(&vision, &weights)?,
        side,
        merge,
        projector,
    }))
}

struct Inkling2 {
    tower: Inkling2Tower,
    /// A token's side in pixels, and in patches.
    side: i32,
    merge: i32,
    projector: Projector,
}

impl Inkling2 {
    /// `pixels` with `colour` below them and to their right, up to whole tokens.
    fn padded(&self, pixels: &Array, colour: [f32; 3]) -> Result<Array> {
        let colour = cast(&Array::from_slice(&colour, &[3]), pixels.dtype())?;
        let mut padded = pixels.clone();
        for axis in [1, 2] {
            let mut shape = padded.shape().to_vec();
            shape[axis] = (-shape[axis]).rem_euclid(self.side);
            if shape[axis] > 0 {
                padded = join(&[padded, ops::broadcast_to(&colour, &shape)?], axis as i32)?;
            }
        }
        Ok(padded)
    }
}

impl Encoder for Inkling2 {
    fn encode(&self, pixels: &Array, group: &TileGroup) -> Result<Array> {
        let features = self.tower.forward(&self.padded(pixels, group.normalized(PADDING))?)?;
        self.projector.forward(&squares(&features, self.merge)?)
    }
}
