//! Idefics3 and SmolVLM: tagged tiles and then an overview, each reduced to a few tokens by pixel
//! shuffle.

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::layers::{Linear, NO_LORA};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::pixels::{Size, cut};
use mlxcel_image::{Expansion, ImageProcessor, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, check_square, text_width, token, with_defaults};
use crate::encoder::Encoder;
use crate::towers::{TowerShape, Vit, squares};

pub(super) const FENCE: &str = "<fake_token_around_image>";
pub(super) const OVERVIEW: &str = "<global-img>";

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let top_level = json!({"image_token_id": 128257, "scale_factor": 2});
    with_defaults(
        config,
        top_level,
        json!({"model_type": "llama", "hidden_size": 4096}),
        json!({"model_type": "idefics3_vision"}),
    )
}

/// The tower's config, and how many patches along a side make one token.
fn tower_config(config: &Config) -> Result<(Config, i32)> {
    let vision = Vit::with_defaults(&config.section("vision_config")?)?;
    let factor = config.count("scale_factor")?;
    if TowerShape::read(&vision)?.grid() % factor != 0 {
        return Err(config.invalid(
            "scale_factor",
            format!("is {factor}, which does not divide the tower's patches"),
        ));
    }
    Ok((vision, factor))
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let marker = token(config, "image_token_id", token_name)?;
    let (tiling, preprocessor) = Tagged::read(config, preprocessor)?;
    ImageProcessor::new(&preprocessor, &marker, &marker, tiling)
}

/// Cuts an image into tiles that are each tagged with their row and column, and adds an overview.
pub(super) struct Tagged {
    pub side: u32,
    pub longest_edge: u32,
    splits: bool,
    pub tokens: usize,
}

impl Tagged {
    /// Also returns `preprocessor` with the family's defaults.
    pub fn read(config: &Config, preprocessor: &Config) -> Result<(Self, Config)> {
        let (vision, factor) = tower_config(config)?;
        let shape = TowerShape::read(&vision)?;
        check_square(preprocessor, "max_image_size", shape.side)?;
        let preprocessor = preprocessor.with_defaults(json!({
            "resample": 1, "image_mean": 0.5, "image_std": 0.5, "do_image_splitting": true,
            "size": {"longest_edge": 4 * shape.side},
        }));
        let tiling = Self {
            side: shape.side as u32,
            longest_edge: preprocessor.section("size")?.count("longest_edge")? as u32,
            splits: preprocessor.flag("do_image_splitting")?,
            tokens: (shape.grid() / factor).pow(2) as usize,
        };
        Ok((tiling, preprocessor))
    }

    /// The image's size with its longer edge at `longest`, and that size rounded up to whole tiles.
    pub fn sizes(&self, (width, height): Size, longest: u32) -> [Size; 2] {
        let shorter = |longer: u32, (width, height): Size| {
            let ratio = f64::from(width) / f64::from(height);
            (if width >= height { f64::from(longer) / ratio } else { f64::from(longer) * ratio }
                as u32)
                .max(1)
        };
        let oriented = |longer: u32, shorter: u32| {
            if width >= height { (longer, shorter) } else { (shorter, longer) }
        };
        let resized = oriented(longest, shorter(longest, (width, height)).next_multiple_of(2));
        let tiled = longest.next_multiple_of(self.side);
        [resized, oriented(tiled, shorter(tiled, resized).next_multiple_of(self.side))]
    }
}

impl Tiling for Tagged {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let sizes_at = |longest| self.sizes(image.dimensions(), longest);
        let is_allowed = |[_, (width, height)]: &[Size; 2]| {
            ((width * height / self.side.pow(2)) as usize) < expansion.max_tiles()
        };
        let smaller =
            (1..self.longest_edge.div_ceil(self.side)).rev().map(|tiles| tiles * self.side);
        let allowed = [self.longest_edge].into_iter().chain(smaller).map(sizes_at).find(is_allowed);
        let [resized, tiled] = allowed.unwrap_or(sizes_at(self.side));

        let resampler = expansion.resampler();
        let mut picture = resampler.resize(image, resized)?;
        if self.splits && tiled != (self.side, self.side) {
            picture = resampler.resize(&picture, tiled)?;
            for (row, tiles) in (1..).zip(cut(&picture, self.side)) {
                for (column, tile) in (1..).zip(tiles) {
                    expansion.text += &format!("{FENCE}<row_{row}_col_{column}>");
                    expansion.add_tile(tile, self.tokens);
                }
                expansion.text += "\n";
            }
            expansion.text += "\n";
        }
        expansion.text += &format!("{FENCE}{OVERVIEW}");
        expansion.add_tile(resampler.resize(&picture, (self.side, self.side))?, self.tokens);
        expansion.text += FENCE;
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, weights: &Weights) -> Result<Box<dyn Encoder>> {
    let (vision, factor) = tower_config(config)?;
    let tower = Vit::load(&vision, weights, None)?;
    let place = weights.find(
        &["model.connector.modality_projection.proj", "connector.modality_projection.proj"],
        "weight",
    );
    let projection = Linear::load(
        &weights.at(place),
        tower.shape.width.saturating_mul(factor * factor),
        text_width(config)?,
        false,
    )?;
    Ok(Box::new(Idefics3 { tower, factor, projection }))
}

struct Idefics3 {
    tower: Vit,
    factor: i32,
    projection: Linear,
}

impl Encoder for Idefics3 {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let grid = self.tower.shape.grid();
        self.projection.forward(
            &squares(&self.tower.forward(pixels)?.reshape(&[1, grid, grid, -1])?, self.factor)?,
            NO_LORA,
        )
    }
}
