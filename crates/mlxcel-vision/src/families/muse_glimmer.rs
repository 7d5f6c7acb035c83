//! Muse Glimmer: the whole image, on the grid of tokens that is nearest to its shape.

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::layers::{Activation, Functions, Linear, NO_LORA, Norm, named_activation};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::{Expansion, Grid, ImageProcessor, MAX_PIXELS, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, text_width, token, token_side, with_defaults};
use super::qwen3_vl::{Tagged, with_text_section};
use crate::encoder::Encoder;
use crate::towers::Projector;
use crate::towers::muse::MuseTower;

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let top_level = json!({
        "image_token_id": 200092, "out_hidden_size": 6144, "projector_hidden_size": 4096,
        "projector_hidden_act": "gelu",
    });
    let text = json!({"hidden_size": 6656, "rms_norm_eps": 1e-5});
    let vision = json!({
        "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 50,
        "num_attention_heads": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-5, "patch_size": 14,
        "patch_temporal": 2, "merge_size": 2, "pos_emb_height": 32, "pos_emb_width": 32,
        "rope_theta": 10000,
    });
    with_defaults(&with_text_section(config)?, top_level, text, vision)
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let preprocessor = &preprocessor.with_defaults(
        json!({"resample": 1, "image_mean": 0.5, "image_std": 0.5, "max_image_tokens": 4096}),
    );
    let vision = config.section("vision_config")?;
    let merge = vision.count("merge_size")?;
    preprocessor.only("merge_size", merge)?;
    let side = token_side(&vision, merge, preprocessor)?;
    let limit = MAX_PIXELS as f64 / f64::from(side * side);
    let most = f64::from(preprocessor.length("max_image_tokens")?).min(limit.floor());
    let tags = ["<|image_start|>", "<|image_end|>"].map(String::from);
    let placeholder = token(config, "image_token_id", token_name)?;
    let tiling = Tagged { tags, tiling: NearestShape { side, most } };
    ImageProcessor::new(preprocessor, &placeholder, &placeholder, tiling)
}

/// Rounds each side up or down to whole tokens, whichever keeps the image's shape best.
struct NearestShape {
    side: u32,
    /// The most tokens.
    most: f64,
}

impl NearestShape {
    fn grid(&self, height: f64, width: f64) -> Grid {
        let [mut rows, mut columns] = [height, width].map(|edge| edge / f64::from(self.side));
        if rows * columns > self.most {
            let ratio = columns / rows;
            rows = (self.most / ratio).sqrt();
            columns = rows * ratio;
        }
        let [down, across] = [rows, columns].map(|count| [count.floor(), count.ceil()]);
        let candidates = down.into_iter().flat_map(|rows| across.map(|n| [rows as u64, n as u64]));
        let distortion =
            |&[rows, columns]: &[u64; 2]| (rows as f64 / columns as f64 - height / width).abs();
        let [rows, columns] = in_python_set_order(candidates)
            .filter(|[rows, columns]| (1..=self.most as u64).contains(&(rows * columns)))
            .min_by(|one, other| distortion(one).total_cmp(&distortion(other)))
            .unwrap_or(
                [rows, columns].map(|count| count.round_ties_even().clamp(1.0, self.most) as u64),
            );
        Grid { rows: rows as usize, columns: columns as usize }
    }
}

/// Up to four pairs, in the order in which a CPython `set` gives them back. The reference takes the
/// first of equally good grids from such a set, and nearly every square image has two.
fn in_python_set_order(pairs: impl Iterator<Item = [u64; 2]>) -> impl Iterator<Item = [u64; 2]> {
    const PRIMES: [u64; 3] = [11400714785074694791, 14029467366897019727, 2870177450012600261];
    let mix = |hash: u64, number: &u64| {
        hash.wrapping_add(number.wrapping_mul(PRIMES[1])).rotate_left(31).wrapping_mul(PRIMES[0])
    };
    let mut slots = [None; 8];
    for pair in pairs {
        let mut hash = pair.iter().fold(PRIMES[2], mix).wrapping_add(2 ^ PRIMES[2] ^ 3527539);
        let mut slot = hash % 8;
        while slots[slot as usize].is_some_and(|held| held != pair) {
            hash >>= 5;
            slot = (slot * 5 + 1 + hash) % 8;
        }
        slots[slot as usize] = Some(pair);
    }
    slots.into_iter().flatten()
}

impl Tiling for NearestShape {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let grid = self.grid(image.height().into(), image.width().into());
        let grid = grid.within_tiles(expansion.max_tiles());
        expansion.add_tile(grid.fill(image, self.side, expansion.resampler())?, grid.tokens());
        Ok(())
    }
}

struct Muse {
    tower: MuseTower,
    adapter: Projector,
    activation: Activation,
    projection: Linear,
    norm: Norm,
    functions: Functions,
}

pub(super) fn encoder(config: &Config, root: &Weights) -> Result<Box<dyn Encoder>> {
    let module =
        |name: &str, witness| root.at(root.find(&[&format!("model.{name}"), name], witness));
    let vision = config.section("vision_config")?;
    let merged = vision.size("hidden_size")?.saturating_mul(vision.count("merge_size")?.pow(2));
    if config.size("out_hidden_size")? != merged {
        return Err(config.invalid("out_hidden_size", format!("is not the tower's, {merged}")));
    }
    let hidden = config.size("projector_hidden_size")?;
    let activation = named_activation(config, "projector_hidden_act")?;
    let adapter = module("vision_adapter", "fc1.weight");
    let widths = [merged, hidden, hidden];
    let projection = module("vision_projection", "weight");
    Ok(Box::new(Muse {
        tower: MuseTower::load(&vision, &module("vision_tower", "ln_pre.weight"))?,
        adapter: Projector::load(&adapter, ["fc1", "fc2"], widths, activation, false)?,
        activation,
        projection: Linear::load(&projection, hidden, text_width(config)?, false)?,
        norm: Norm::weightless(root, config.section("text_config")?.positive("rms_norm_eps")?),
        functions: Functions::of(root),
    }))
}

impl Encoder for Muse {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let adapted = self.adapter.forward(&self.tower.forward(pixels)?)?;
        let activated = self.functions.activate(self.activation, &adapted)?;
        self.norm.forward(&self.projection.forward(&activated, NO_LORA)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The counts are those of transformers' `smart_resize`.
    #[test]
    fn a_square_image_is_rounded_up_or_down_as_in_transformers() {
        let tiling = NearestShape { side: 28, most: 4096.0 };
        let rounded_up = [(64, 3), (200, 8), (256, 10), (512, 19), (768, 28), (1024, 37)];
        let rounded_down = [(30, 1), (128, 4), (300, 10), (400, 14), (600, 21), (4000, 64)];
        for (edge, count) in rounded_up.into_iter().chain(rounded_down) {
            let grid = tiling.grid(edge.into(), edge.into());
            assert_eq!(grid, Grid { rows: count, columns: count }, "{edge} pixels");
        }
    }
}
