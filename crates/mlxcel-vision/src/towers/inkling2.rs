//! Inkling 2's tower: a class token, a learnt grid of positions, RoPE, and scaled layers.

use mlx_rs::Array;
use mlxcel_core::backend::ops::{join, narrow};
use mlxcel_core::layers::{Functions, Linear, NO_LORA, Norm, named_activation};
use mlxcel_core::{Config, Result, Weights};

use super::positions::{Filter, PositionGrid};
use super::{Block, BlockSpec, patch_grid, rope_frequencies, squares};

const PUBLISHED_NAMES: [(&str, &str); 8] = [
    ("pre_layernorm", "ln_pre"),
    ("input_layernorm", "ln_1"),
    ("post_attention_layernorm", "ln_2"),
    ("lambda_1", "ls_1.gamma"),
    ("lambda_2", "ls_2.gamma"),
    ("o_proj", "out_proj"),
    ("up_proj", "c_fc"),
    ("down_proj", "c_proj"),
];
const MLX_VLM_NAMES: [(&str, &str); 5] = [
    ("input_layernorm", "layernorm_before"),
    ("post_attention_layernorm", "layernorm_after"),
    ("o_proj", "out_proj"),
    ("up_proj", "fc1"),
    ("down_proj", "fc2"),
];

pub(crate) struct Inkling2Tower {
    patch: i32,
    patches: Linear,
    positions: PositionGrid,
    /// `[1, 1, width]`, with its position added.
    class_token: Array,
    first_norm: Norm,
    /// For the row and for the column.
    frequencies: [Vec<f32>; 2],
    blocks: Vec<Block>,
    functions: Functions,
}

impl Inkling2Tower {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        config.only("num_channels", 3)?;
        let weights = if weights.has("pre_layernorm.weight") {
            weights.renamed(&MLX_VLM_NAMES)
        } else {
            weights.at("backbone").renamed(&PUBLISHED_NAMES)
        };
        let activation = named_activation(config, "hidden_act")?;
        let spec = BlockSpec::read(config, activation, config.positive("layer_norm_eps")?)?;
        let width = spec.mlp.width;
        let block = |index| {
            let layer = weights.at("layers").at(index);
            let scales = [layer.tensor("lambda_1", &[width])?, layer.tensor("lambda_2", &[width])?];
            Ok(Block::load(&spec, &layer)?.with_layer_scales(scales))
        };
        // The first half of the pairs turns with the column, and the second with the row.
        let pairs = rope_frequencies(config, spec.head_dim(), spec.head_dim() / 4)?;
        let still = vec![0.0; pairs.len()];
        let frequencies = [[&still[..], &pairs].concat(), [&pairs[..], &still].concat()];

        let embeddings = weights.at("embeddings");
        let patch = config.count("patch_size")?;
        let inputs = 3 * patch * patch;
        let side = config.count("posemb_grid_size")?;
        let table = embeddings.tensor("position_embedding", &[side * side, width])?;
        let class_position = embeddings.tensor("cls_position_embedding", &[width])?;
        let class_token = embeddings.tensor("class_embedding", &[width])?.add(class_position)?;
        Ok(Self {
            patch,
            patches: Linear::load(&embeddings.at("patch_embedding"), inputs, width, false)?,
            positions: PositionGrid::new(&table, [side; 2], Filter::Linear)?,
            class_token: class_token.reshape(&[1, 1, width])?,
            first_norm: spec.norm(&weights.at("pre_layernorm"))?,
            frequencies,
            blocks: (0..config.count("num_hidden_layers")?).map(block).collect::<Result<_>>()?,
            functions: Functions::of(&weights),
        })
    }

    /// `[1, H, W, 3]` to `[1, rows, columns, width]`.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let grid @ [rows, columns] = patch_grid(pixels, self.patch);
        // The class token has row and column 0 to itself.
        let of_patches = (0..rows * columns).map(|at| [1 + at / columns, 1 + at % columns]);
        let places = Vec::from_iter([[0, 0]].into_iter().chain(of_patches));
        let rope = self.functions.patch_rope(self.frequencies.clone(), &places, true);
        let patches = self.patches.forward(&squares(pixels, self.patch)?, NO_LORA)?;
        let tokens = [self.class_token.clone(), self.positions.add_to(&patches, grid)?];
        let mut x = self.first_norm.forward(&join(&tokens, 1)?)?;
        for block in &self.blocks {
            x = block.forward(&x, |heads| rope.forward(heads))?;
        }
        Ok(narrow(&x, 1, 1..x.dim(1))?.reshape(&[1, rows, columns, -1])?)
    }
}
