//! Mistral 3: the whole image through Pixtral's tower, with a break after each row of tokens.

use image::RgbImage;
use mlx_rs::Array;
use mlxcel_core::layers::{Conv2dSpec, Functions, Linear, NO_LORA, Norm, named_activation};
use mlxcel_core::{Config, Result, Weights};
use mlxcel_image::{Expansion, Grid, ImageProcessor, TileGroup, Tiling};
use serde_json::json;

use super::config::{TokenNames, token, token_side, with_defaults};
use super::llava::{projector, with_clip_defaults};
use crate::encoder::Encoder;
use crate::towers::{
    Block, BlockSpec, Projector, patch_grid, rope_frequencies, squares, squares_by_channel,
};

/// The epsilon of the tower's norms is fixed, whatever the config says.
const EPSILON: f32 = 1e-5;
const PLACES: [&str; 3] = ["vision_tower", "vision_tower.vision_model", "model.vision_tower"];
const NAMES: [(&str, &str); 4] = [
    ("input_layernorm", "attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn", "attention"),
    ("mlp", "feed_forward"),
];

pub(super) fn defaults(config: &Config) -> Result<Config> {
    let top_level = json!({
        "image_token_id": 10, "projector_hidden_act": "gelu", "vision_feature_layer": -1,
        "spatial_merge_size": 2,
    });
    let vision = json!({
        "model_type": "pixtral", "hidden_size": 1024, "intermediate_size": 4096,
        "num_hidden_layers": 24, "num_attention_heads": 16, "patch_size": 16, "hidden_act": "gelu",
        "rope_theta": 10000,
    });
    with_defaults(config, top_level, json!({"model_type": "mistral", "hidden_size": 4096}), vision)
}

pub(super) fn processor(
    config: &Config,
    preprocessor: &Config,
    token_name: TokenNames,
) -> Result<ImageProcessor> {
    let preprocessor =
        with_clip_defaults(preprocessor).with_defaults(json!({"size": {"longest_edge": 1024}}));
    let size = preprocessor.section("size")?;
    let edge = |key: &str| size.clone().with_alias("longest_edge", key).size("longest_edge");
    let merge = config.count("spatial_merge_size")?;
    let tiling = WithinEdges {
        side: token_side(&config.section("vision_config")?, merge, &preprocessor)?,
        most: [edge("height")?, edge("width")?].map(f64::from),
    };
    let placeholder = token(config, "image_token_id", token_name)?;
    ImageProcessor::new(&preprocessor, &placeholder, &placeholder, tiling)
}

/// Shrinks an image that is too high or too wide, and rounds each side up to whole tokens.
struct WithinEdges {
    side: u32,
    /// The largest height and width.
    most: [f64; 2],
}

impl Tiling for WithinEdges {
    fn expand(&self, image: &RgbImage, expansion: &mut Expansion) -> Result<()> {
        let edges = [image.height(), image.width()].map(f64::from);
        let excess = (edges[0] / self.most[0]).max(edges[1] / self.most[1]).max(1.0);
        let [rows, columns] =
            edges.map(|edge| ((edge / excess) as usize).div_ceil(self.side as usize).max(1));
        let grid = Grid { rows, columns }.within_tiles(expansion.max_tiles());
        expansion.add_rows(
            grid.fill(image, self.side, expansion.resampler())?,
            grid,
            "[IMG_BREAK]",
        );
        expansion.text += "[IMG_END]";
        Ok(())
    }
}

pub(super) fn encoder(config: &Config, root: &Weights) -> Result<Box<dyn Encoder>> {
    let vision = &config.section("vision_config")?;
    vision.only("model_type", "pixtral")?;
    vision.only("num_channels", 3)?;
    let weights = root.at(root.find(&PLACES, "ln_pre.weight"));
    let activation = named_activation(vision, "hidden_act")?;
    let spec = BlockSpec::read(vision, activation, EPSILON)?.like_llama(false);
    let width = spec.mlp.width;
    let patch = vision.count("patch_size")?;
    let convolution = Conv2dSpec::of_patches(patch, width, false);
    let frequencies = rope_frequencies(vision, spec.head_dim(), spec.head_dim() / 2)?;

    let merge = config.count("spatial_merge_size")?;
    let joiner = root
        .at(root.find(&["multi_modal_projector", "model.multi_modal_projector"], "norm.weight"));
    let text_epsilon = config.section("text_config")?.maybe("rms_norm_eps", Config::positive)?;
    let merged = width.saturating_mul(merge * merge);
    Ok(Box::new(Mistral3 {
        patch,
        patches: convolution.load_as_linear(&weights.at("patch_conv"))?,
        first_norm: spec.norm(&weights.at("ln_pre"))?,
        frequencies: [0, 1].map(|first| frequencies[first..].iter().step_by(2).copied().collect()),
        blocks: load_blocks(config, &spec, &weights.at("transformer.layers").renamed(&NAMES))?,
        last_norm: Norm::rms(&joiner.at("norm"), width, text_epsilon.unwrap_or(EPSILON))?,
        merge,
        merger: Linear::load(&joiner.at("patch_merger.merging_layer"), merged, width, false)?,
        projector: projector(config, root, width)?,
        functions: Functions::of(root),
    }))
}

/// Loads the layers up to `vision_feature_layer`. Later layers would not be used.
fn load_blocks(config: &Config, spec: &BlockSpec, weights: &Weights) -> Result<Vec<Block>> {
    const KEY: &str = "vision_feature_layer";
    let layers = config.section("vision_config")?.count("num_hidden_layers")?;
    let index: i32 = config.get(KEY)?;
    if !(-layers - 1..=layers).contains(&index) {
        return Err(config.invalid(KEY, format!("is {index}, but the tower has {layers} layers")));
    }
    let depth = index.rem_euclid(layers + 1);
    for unused in depth..layers {
        Block::load(spec, &weights.at(unused).skipped())?;
    }
    (0..depth).map(|index| Block::load(spec, &weights.at(index))).collect()
}

struct Mistral3 {
    patch: i32,
    patches: Linear,
    first_norm: Norm,
    /// RoPE's frequencies for rows, and for columns.
    frequencies: [Vec<f32>; 2],
    blocks: Vec<Block>,
    last_norm: Norm,
    /// How many patches along a side make one token.
    merge: i32,
    merger: Linear,
    projector: Projector,
    functions: Functions,
}

impl Encoder for Mistral3 {
    fn encode(&self, pixels: &Array, _group: &TileGroup) -> Result<Array> {
        let [rows, columns] = patch_grid(pixels, self.patch);
        let [down, across] = &self.frequencies;
        let rope = self.functions.axial_rope([down, across], [rows, columns]);
        let mut x = self
            .first_norm
            .forward(&self.patches.forward(&squares(pixels, self.patch)?, NO_LORA)?)?;
        for block in &self.blocks {
            x = block.forward(&x, |heads| rope.forward(heads))?;
        }
        let patches = self.last_norm.forward(&x)?.reshape(&[1, rows, columns, -1])?;
        self.projector
            .forward(&self.merger.forward(&squares_by_channel(&patches, self.merge)?, NO_LORA)?)
    }
}
