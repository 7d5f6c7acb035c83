//! GLM's tower: RoPE, norms on queries and keys, a strided convolution and a gated merger.

use mlx_rs::Array;
use mlxcel_core::layers::{Activation, Conv2dSpec, Functions, Linear, Mlp, MlpSpec, NO_LORA, Norm};
use mlxcel_core::{Config, Result, Weights};

use super::qwen::Patches;
use super::windows::Stack;
use super::{BlockSpec, patch_grid, squares};

/// The epsilon of the merger's norm is fixed, whatever the config says.
const MERGER_EPSILON: f32 = 1e-5;

pub(crate) struct GlmTower {
    patch: i32,
    patches: Patches,
    stack: Stack,
    last_norm: Norm,
    merge: i32,
    downsample: Linear,
    projection: Linear,
    projection_norm: Norm,
    mlp: Mlp,
    functions: Functions,
}

impl GlmTower {
    /// `activation` is that of every gate, and `merger_hidden` the merger's intermediate size.
    pub fn load(
        config: &Config,
        weights: &Weights,
        activation: Activation,
        merger_hidden: i32,
    ) -> Result<Self> {
        let spec = BlockSpec::read(config, activation, config.positive("rms_norm_eps")?)?;
        let spec =
            BlockSpec { head_norms: true, ..spec.like_llama(config.flag("attention_bias")?) };
        let merge = config.count("spatial_merge_size")?;
        let width = config.size("out_hidden_size")?;
        let downsample = Conv2dSpec {
            inputs: spec.mlp.width,
            outputs: width,
            size: merge,
            stride: merge,
            depthwise: false,
            bias: true,
        };
        let merger = weights.at("merger");
        let norm = merger.at("post_projection_norm");
        let mlp = MlpSpec { width, hidden: merger_hidden, bias: false, ..spec.mlp };
        Ok(Self {
            patch: config.count("patch_size")?,
            patches: Patches::load(config, &weights.at("patch_embed.proj"), true)?,
            stack: Stack::load(config, &spec, config.count("depth")?, &weights.at("blocks"))?,
            last_norm: spec.norm(&weights.at("post_layernorm"))?,
            merge,
            downsample: downsample.load_as_linear(&weights.at("downsample"))?,
            projection: Linear::load(&merger.at("proj"), width, width, false)?,
            projection_norm: Norm::layer(&norm, width, MERGER_EPSILON, true)?,
            mlp: Mlp::load(&mlp, &merger)?,
            functions: Functions::of(weights),
        })
    }

    /// `[1, H, W, 3]` to `[1, tokens, D]`.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let grid @ [rows, columns] = patch_grid(pixels, self.patch);
        let patches = self.patches.forward(pixels)?;
        let x = self.last_norm.forward(&self.stack.forward(&patches, grid)?)?;
        let merged = squares(&x.reshape(&[1, rows, columns, -1])?, self.merge)?;
        let x = self.projection.forward(&self.downsample.forward(&merged, NO_LORA)?, NO_LORA)?;
        let x = self.functions.activate(Activation::Gelu, &self.projection_norm.forward(&x)?)?;
        self.mlp.run(&x, NO_LORA)
    }
}
