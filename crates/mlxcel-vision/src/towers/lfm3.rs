//! LFM3's tower: gated convolutions over the grid of patches, with attention in some layers.

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::{cast, split};
use mlxcel_core::layers::{
    Activation, Conv2d, Conv2dSpec, Functions, Linear, Mlp, NO_LORA, Norm, layers_of_type,
};
use mlxcel_core::{Config, Result, Weights};

use super::{Block, BlockSpec, patch_grid, rope_frequencies, squares_by_channel};

const NAMES: [(&str, &str); 9] = [
    ("input_layernorm", "operator_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("q_norm", "q_layernorm"),
    ("k_norm", "k_layernorm"),
    ("o_proj", "out_proj"),
    ("mlp", "feed_forward"),
    ("gate_proj", "w1"),
    ("up_proj", "w3"),
    ("down_proj", "w2"),
];

pub(crate) struct Lfm3Tower {
    patch: i32,
    patches: Linear,
    first_norm: Norm,
    frequencies: Vec<f32>,
    layers: Vec<Layer>,
    functions: Functions,
}

enum Layer {
    Attention(Box<Block>),
    Convolution(Box<ConvBlock>),
}

impl Lfm3Tower {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        config.only("in_channels", 3)?;
        let classic = BlockSpec::read(config, Activation::Silu, config.positive("norm_eps")?)?;
        let kv_heads = config.count("num_key_value_heads")?;
        if classic.heads % kv_heads != 0 {
            return Err(config.invalid("num_key_value_heads", "does not divide the query heads"));
        }
        let spec = BlockSpec { kv_heads, head_norms: true, ..classic.like_llama(false) };
        let by_default = |index| index >= 2 && index % 2 == 0;
        let attends =
            layers_of_type(config, "layer_types", ["full_attention", "conv"], by_default)?;
        let layer = |(index, attends)| {
            let weights = weights.at("layers").at(index).renamed(&NAMES);
            Ok(if attends {
                Layer::Attention(Block::load(&spec, &weights)?.into())
            } else {
                Layer::Convolution(ConvBlock::load(config, &spec, &weights)?.into())
            })
        };
        Ok(Self {
            patch: config.count("patch_size")?,
            patches: load_patches(config, &weights.at("patchifier"))?,
            first_norm: spec.norm(&weights.at("embedding_norm"))?,
            frequencies: rope_frequencies(config, spec.head_dim(), spec.head_dim() / 4)?,
            layers: attends.into_iter().enumerate().map(layer).collect::<Result<_>>()?,
            functions: Functions::of(weights),
        })
    }

    /// `[1, H, W, 3]` to `[1, rows, columns, width]`.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let grid @ [rows, columns] = patch_grid(pixels, self.patch);
        let rope = self.functions.axial_rope([&self.frequencies; 2], grid);
        let patches = self.patches.forward(&squares_by_channel(pixels, self.patch)?, NO_LORA)?;
        let mut x = self.first_norm.forward(&patches)?;
        for layer in &self.layers {
            x = match layer {
                Layer::Attention(block) => block.forward(&x, |heads| rope.forward(heads))?,
                Layer::Convolution(block) => block.forward(&x, grid)?,
            };
        }
        Ok(x.reshape(&[1, rows, columns, -1])?)
    }
}

/// Loads the patch embedding, which takes a few video frames for each channel. A still picture is
/// repeated in every frame, so the frames' weights are summed.
fn load_patches(config: &Config, weights: &Weights) -> Result<Linear> {
    let width = config.size("hidden_size")?;
    let frames = config.count("temporal_patch_size")?;
    let pixels = config.count("patch_size")?.pow(2);
    let stored = weights.table(&[width, pixels.saturating_mul(3 * frames)])?;
    let by_frame = cast(&stored, Dtype::Float32)?.reshape(&[width, 3, frames, -1])?;
    let matrix = by_frame.sum_axis(2, false)?.flatten(1, 2)?;
    Linear::from_floats(cast(&matrix, weights.dtype())?, None, weights)
}

/// A pre-norm layer with a depthwise convolution between two gates in the place of attention.
struct ConvBlock {
    conv_norm: Norm,
    in_proj: Linear,
    conv: Conv2d,
    out_proj: Linear,
    mlp_norm: Norm,
    mlp: Mlp,
}

impl ConvBlock {
    fn load(config: &Config, spec: &BlockSpec, weights: &Weights) -> Result<Self> {
        let width = spec.mlp.width;
        let size = config.count("conv_kernel_size")?;
        if size % 2 == 0 {
            return Err(config.invalid("conv_kernel_size", format!("is {size}, but must be odd")));
        }
        let conv = Conv2dSpec {
            inputs: width,
            outputs: width,
            size,
            stride: 1,
            depthwise: true,
            bias: false,
        };
        Ok(Self {
            conv_norm: spec.norm(&weights.at("input_layernorm"))?,
            in_proj: Linear::load(&weights.at("conv.in_proj"), width, 3 * width, false)?,
            conv: Conv2d::load(&conv, &weights.at("conv.spatial_conv"))?,
            out_proj: Linear::load(&weights.at("conv.out_proj"), width, width, false)?,
            mlp_norm: spec.norm(&weights.at("post_attention_layernorm"))?,
            mlp: Mlp::load(&spec.mlp, &weights.at("mlp"))?,
        })
    }

    fn forward(&self, x: &Array, [rows, columns]: [i32; 2]) -> Result<Array> {
        let projected = self.in_proj.forward(&self.conv_norm.forward(x)?, NO_LORA)?;
        let [before, after, input] = split(&projected, 2, [x.dim(2); 3])?;
        let gated = before.multiply(input)?.reshape(&[1, rows, columns, -1])?;
        let mixed = after.multiply(self.conv.forward(&gated)?.flatten(1, 2)?)?;
        let x = x.add(self.out_proj.forward(&mixed, NO_LORA)?)?;
        Ok(x.add(self.mlp.run(&self.mlp_norm.forward(&x)?, NO_LORA)?)?)
    }
}
