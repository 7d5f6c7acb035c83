//! Kimi K2.5's tower, MoonViT: a learnt grid of positions stretched over the picture, and RoPE.

use mlx_rs::Array;
use mlxcel_core::layers::{Conv2dSpec, Functions, Linear, NO_LORA, Norm, named_activation};
use mlxcel_core::{Config, Result, Weights};

use super::positions::{Filter, PositionGrid};
use super::{Block, BlockSpec, patch_grid, rope_frequencies, squares};

/// The norms' epsilon, which no config states.
const EPSILON: f32 = 1e-5;

pub(crate) struct KimiTower {
    patch: i32,
    patches: Linear,
    positions: PositionGrid,
    /// For the row and for the column.
    frequencies: [Vec<f32>; 2],
    blocks: Vec<Block>,
    last_norm: Norm,
    functions: Functions,
}

impl KimiTower {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let spec = BlockSpec::read(config, named_activation(config, "hidden_act")?, EPSILON)?;
        let width = spec.mlp.width;
        let patch = config.count("patch_size")?;
        let convolution = Conv2dSpec::of_patches(patch, width, true);
        let grid = [config.count("pos_emb_height")?, config.count("pos_emb_width")?];
        let table = weights.tensor("patch_embed.pos_emb.weight", &[grid[0], grid[1], width])?;
        // Pairs turn with the column and with the row by turns.
        let pairs = rope_frequencies(config, spec.head_dim(), spec.head_dim() / 4)?;
        let frequencies = [
            pairs.iter().flat_map(|&frequency| [0.0, frequency]).collect(),
            pairs.iter().flat_map(|&frequency| [frequency, 0.0]).collect(),
        ];
        // mlx-vlm leaves `encoder` out of the names.
        let is_flat = weights.has("final_layernorm.weight");
        let encoder = if is_flat { weights.clone() } else { weights.at("encoder") };
        let block = |index| load_block(&spec, &encoder.at("blocks"), index);
        // transformers saves the convolution in `encoder`, where the published model does not have it.
        let place = weights.find(&["patch_embed.proj", "encoder.patch_embed.proj"], "weight");
        Ok(Self {
            patch,
            patches: convolution.load_as_linear(&weights.at(place))?,
            positions: PositionGrid::new(&table, grid, Filter::Cubic)?,
            frequencies,
            blocks: (0..config.count("num_hidden_layers")?).map(block).collect::<Result<_>>()?,
            last_norm: spec.norm(&encoder.at("final_layernorm"))?,
            functions: Functions::of(weights),
        })
    }

    /// `[1, H, W, 3]` to `[1, rows, columns, width]`.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let grid @ [rows, columns] = patch_grid(pixels, self.patch);
        let places = Vec::from_iter((0..rows * columns).map(|at| [at / columns, at % columns]));
        let rope = self.functions.patch_rope(self.frequencies.clone(), &places, true);
        let patches = self.patches.forward(&squares(pixels, self.patch)?, NO_LORA)?;
        let mut x = self.positions.add_to(&patches, grid)?;
        for block in &self.blocks {
            x = block.forward(&x, |heads| rope.forward(heads))?;
        }
        Ok(self.last_norm.forward(&x)?.reshape(&[1, rows, columns, -1])?)
    }
}

/// Attention's matrices lie in the layer itself, or in mlx-vlm's conversions under `attn`. So the
/// names are given from `blocks`, one level above the layer.
fn load_block(spec: &BlockSpec, blocks: &Weights, index: i32) -> Result<Block> {
    let [within, itself] = [format!("{index}.attn"), index.to_string()];
    let names = [
        ("self_attn", blocks.find(&[&itself, &within], "wqkv.weight")),
        ("input_layernorm", &format!("{index}.norm0")),
        ("post_attention_layernorm", &format!("{index}.norm1")),
        ("mlp", &format!("{index}.mlp")),
        ("qkv", "wqkv"),
        ("o_proj", "wo"),
        ("up_proj", "fc0"),
        ("down_proj", "fc1"),
    ];
    Block::load(spec, &blocks.renamed(&names))
}
