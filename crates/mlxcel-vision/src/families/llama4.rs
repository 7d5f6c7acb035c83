//! Llama 4: tiles on the best-fitting canvas, through a tower with two-dimensional RoPE.

use image::RgbImage;
use mlx_rs::{Array, ops};
use mlxcel_core::backend::ops::{cast, join, narrow, split};
use mlxcel_core::layers::{Activation, Functions, Linear, NO_LORA, Norm};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::pixels::{Size, cut, pad};
use mlxcel_image::{Expansion, ImageProcessor, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, check_square, text_width, token, with_defaults};
use crate::encoder::Encoder;
use crate::towers::{Block, BlockSpec, Projector, TowerShape, squares, squares_by_channel};

const MARKER: &str = "<|image|>";
/// The epsilon of the tower's norms is fixed, whatever the config says.
const EPSILON: f32 = 1e-5;

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let vision = json!({
        "hidden_size": 768, "intermediate_size": 5632, "num_hidden_layers": 34, "num_attention_heads": 16,
        "image_size": 448, "patch_size": 14, "pixel_shuffle_ratio": 0.5, "projector_input_dim": 4096,
        "projector_output_dim": 4096, "vision_output_dim": 7680, "rope_theta": 10000,
    });
    with_defaults(
        config,
        json!({"image_token_id": 200092}),
        json!({"model_type": "llama4_text", "hidden_size": 5120}),
        vision,
    )
}

/// How many patches along a side make one token.
fn shuffle_factor(vision: &Config) -> Result<i32> {
    match vision.positive("pixel_shuffle_ratio")?.recip() {
        factor
            if factor.fract() == 0.0
                && factor >= 1.0
                && TowerShape::read(vision)?.grid() % factor as i32 == 0 =>
        {
            Ok(factor as i32)
        }
        _ => Err(vision.unsupported("pixel_shuffle_ratio")),
    }
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let vision = config.section("vision_config")?;
    let shape = TowerShape::read(&vision)?;
    check_square(preprocessor, "size", shape.side)?;
    preprocessor.only("resize_to_max_canvas", false)?;
    let preprocessor = preprocessor.with_defaults(
        json!({"resample": 2, "image_mean": 0.5, "image_std": 0.5, "max_patches": 16}),
    );
    let tiling = Canvas {
        side: shape.side as u32,
        max_tiles: preprocessor.count("max_patches")? as usize,
        tokens: (shape.grid() / shuffle_factor(&vision)?).pow(2) as usize,
    };
    ImageProcessor::new(
        &preprocessor,
        MARKER,
        &token(config, "image_token_id", token_name)?,
        tiling,
    )?
    .normalizing_in_bf16(&preprocessor)
}

/// Pads an image onto a canvas of whole tiles, and adds an overview if there are several.
struct Canvas {
    side: u32,
    max_tiles: usize,
    tokens: usize,
}

impl Canvas {
    /// The canvas that enlarges the image least, or else shrinks it least. The smallest canvas wins
    /// a tie.
    fn best(&self, (width, height): Size, tiles: u32) -> Size {
        let grids =
            (1..=tiles).flat_map(|down| (1..=tiles / down).map(move |across| (across, down)));
        let demerit = |&(across, down): &Size| {
            let scale = (across as f32 / width as f32).min(down as f32 / height as f32);
            // Positive floats order as their bits do.
            (
                scale < 1.0,
                if scale < 1.0 { !scale.to_bits() } else { scale.to_bits() },
                across * down,
            )
        };
        grids
            .map(|(across, down)| (across * self.side, down * self.side))
            .min_by_key(demerit)
            .unwrap_or((self.side, self.side))
    }
}

impl Tiling for Canvas {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let resampler = expansion.resampler();
        let (width, height) = image.dimensions();
        let canvas =
            self.best((width, height), self.max_tiles.min(expansion.max_tiles() - 1) as u32);
        // An image is enlarged no further than one tile.
        let target = (width.max(self.side).min(canvas.0), height.max(self.side).min(canvas.1));
        let scales =
            (f64::from(target.0) / f64::from(width), f64::from(target.1) / f64::from(height));
        let scaled =
            |edge: u32, scale: f64, limit: u32| ((f64::from(edge) * scale) as u32).clamp(1, limit);
        let size = if scales.0 < scales.1 {
            (target.0, scaled(height, scales.0, target.1))
        } else {
            (scaled(width, scales.1, target.0), target.1)
        };
        let mut overview = pad(&resampler.resize(image, size)?, canvas, (0, 0), [0; 3]);

        expansion.text += "<|image_start|>";
        if canvas != (self.side, self.side) {
            for tiles in cut(&overview, self.side) {
                for (column, tile) in tiles.into_iter().enumerate() {
                    expansion.text += if column > 0 { "<|tile_x_separator|>" } else { "" };
                    expansion.add_tile(tile, self.tokens);
                }
                expansion.text += "<|tile_y_separator|>";
            }
            overview = resampler.resize(image, (self.side, self.side))?;
        }
        expansion.text += MARKER;
        expansion.add_tile(overview, self.tokens);
        expansion.text += "<|image_end|>";
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, root: &Weights) -> Result<Box<dyn Encoder>> {
    let vision = &config.section("vision_config")?;
    let weights = root.at("vision_model");
    let shape @ TowerShape { width, patch, .. } = TowerShape::read(vision)?;
    let factor = shuffle_factor(vision)?;
    let norm = |name: &str| Norm::layer(&weights.at(name), width, EPSILON, true);
    let spec = BlockSpec::read(vision, Activation::Gelu, EPSILON)?;
    let layers = weights.at("model.layers").renamed(&[("up_proj", "fc1"), ("down_proj", "fc2")]);
    let block = |index| Block::load(&spec, &layers.at(index));
    let adapter = [
        width.saturating_mul(factor * factor),
        vision.size("projector_input_dim")?,
        vision.size("projector_output_dim")?,
    ];
    Ok(Box::new(Llama4 {
        shape,
        patches: Linear::load(
            &weights.at("patch_embedding.linear"),
            3 * patch * patch,
            width,
            false,
        )?,
        class_token: weights.tensor("class_embedding", &[width])?,
        positions: weights.tensor("positional_embedding_vlm", &[shape.grid().pow(2) + 1, width])?,
        first_norm: norm("layernorm_pre")?,
        last_norm: norm("layernorm_post")?,
        theta: rope_theta(vision, shape)?,
        blocks: (0..shape.layers).map(block).collect::<Result<_>>()?,
        factor,
        adapter: Projector::load(
            &weights.at("vision_adapter.mlp"),
            ["fc1", "fc2"],
            adapter,
            Activation::Gelu,
            false,
        )?,
        projection: Linear::load(
            &root.at("multi_modal_projector.linear_1"),
            vision.size("vision_output_dim")?,
            text_width(config)?,
            false,
        )?,
        functions: Functions::of(root),
    }))
}

fn rope_theta(vision: &Config, shape: TowerShape) -> Result<f32> {
    if shape.width / shape.heads % 4 != 0 {
        return Err(
            vision.invalid("num_attention_heads", "leaves heads whose width is no multiple of 4")
        );
    }
    let rope = vision.maybe("rope_parameters", Config::section)?.unwrap_or(vision.clone());
    rope.only("rope_type", "default")?;
    rope.positive("rope_theta")
}

struct Llama4 {
    shape: TowerShape,
    patches: Linear,
    class_token: Array,
    positions: Array,
    first_norm: Norm,
    last_norm: Norm,
    theta: f32,
    blocks: Vec<Block>,
    factor: i32,
    adapter: Projector,
    projection: Linear,
    functions: Functions,
}

impl Llama4 {
    /// RoPE's angles, `[patches + 1, pairs, 1]`. Half of the pairs rotate with the column, and half
    /// with the row. The class token does not rotate.
    fn angles(&self) -> Array {
        let grid = self.shape.grid();
        let half = self.shape.width / self.shape.heads / 4;
        let angle = |patch: i32, pair: i32| {
            let place = if patch == grid * grid {
                0
            } else {
                1 + if pair < half { patch % grid } else { patch / grid }
            };
            place as f32 / self.theta.powf((pair % half) as f32 / half as f32)
        };
        let angles =
            (0..=grid * grid).flat_map(|patch| (0..2 * half).map(move |pair| angle(patch, pair)));
        Array::from_iter(angles, &[grid * grid + 1, 2 * half, 1])
    }
}

impl Encoder for Llama4 {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let grid = self.shape.grid();
        let angles = self.angles();
        let (cos, sin) =
            (cast(&angles.cos()?, pixels.dtype())?, cast(&angles.sin()?, pixels.dtype())?);
        let rotate = |x: Array| {
            let [a, b] = split(&x.reshape(&[1, x.dim(1), x.dim(2), -1, 2])?, -1, [1, 1])?;
            let turned = [
                a.multiply(&cos)?.subtract(b.multiply(&sin)?)?,
                a.multiply(&sin)?.add(b.multiply(&cos)?)?,
            ];
            Ok(join(&turned, -1)?.reshape(x.shape())?)
        };
        let channels_first = squares_by_channel(pixels, self.shape.patch)?;
        let class_token = ops::broadcast_to(&self.class_token, &[1, 1, self.shape.width])?;
        let x = join(&[self.patches.forward(&channels_first, NO_LORA)?, class_token], 1)?
            .add(&self.positions)?;
        let mut x = self.first_norm.forward(&x)?;
        for block in &self.blocks {
            x = block.forward(&x, rotate)?;
        }
        let patches = self
            .last_norm
            .forward(&narrow(&x, 1, 0..grid * grid)?)?
            .reshape(&[1, grid, grid, -1])?;
        let adapted = self.adapter.forward(&squares(&patches, self.factor)?)?;
        self.projection.forward(&self.functions.activate(Activation::Gelu, &adapted)?, NO_LORA)
    }
}
