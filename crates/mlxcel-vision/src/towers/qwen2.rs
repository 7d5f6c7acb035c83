//! The towers of Qwen2-VL and Qwen2.5-VL, which have RoPE and no learnt positions.

use mlx_rs::Array;
use mlxcel_core::layers::named_activation;
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::qwen::{EPSILON, Merger, Normed, Patches};
use super::windows::Stack;
use super::{BlockSpec, patch_grid};

const MERGER_NAMES: [(&str, &str); 3] =
    [("norm", "ln_q"), ("linear_fc1", "mlp.0"), ("linear_fc2", "mlp.2")];

pub(crate) struct Qwen2Tower {
    patch: i32,
    patches: Patches,
    stack: Stack,
    merger: Merger,
}

impl Qwen2Tower {
    /// Qwen2-VL's tower. Its `hidden_size` is the width of its output.
    pub fn load_qwen2(config: &Config, weights: &Weights) -> Result<Self> {
        let width = config.size("embed_dim")?;
        let hidden = (f64::from(width) * config.get::<f64>("mlp_ratio")?) as i32;
        if hidden < 1 {
            return Err(config.invalid("mlp_ratio", "leaves the feed-forward network no width"));
        }
        let config = &config.with_fields(json!({
            "hidden_size": width, "intermediate_size": hidden,
            "out_hidden_size": config.size("hidden_size")?,
        }));
        let spec = BlockSpec::read(config, named_activation(config, "hidden_act")?, EPSILON)?;
        Self::load(config, &spec, &weights.renamed(&[("up_proj", "fc1"), ("down_proj", "fc2")]))
    }

    /// Qwen2.5-VL's tower, most of whose layers attend within windows.
    pub fn load_qwen2_5(config: &Config, weights: &Weights) -> Result<Self> {
        let spec = BlockSpec::read(config, named_activation(config, "hidden_act")?, EPSILON)?;
        let tower = Self::load(config, &spec.like_llama(true), weights)?;
        let merge = config.count("spatial_merge_size")?;
        let tokens = config.length("window_size")? / merge / tower.patch;
        if tokens == 0 {
            return Err(config.invalid("window_size", "is less than the side of one token"));
        }
        let global: Vec<usize> = config.get("fullatt_block_indexes")?;
        let stack = tower.stack.with_windows(tokens * merge, |index| !global.contains(&index));
        Ok(Self { stack, ..tower })
    }

    fn load(config: &Config, spec: &BlockSpec, weights: &Weights) -> Result<Self> {
        let merger = weights.at("merger").renamed(&MERGER_NAMES);
        Ok(Self {
            patch: config.count("patch_size")?,
            patches: Patches::load(config, &weights.at("patch_embed.proj"), false)?,
            stack: Stack::load(config, spec, config.count("depth")?, &weights.at("blocks"))?,
            merger: Merger::load(config, spec, &merger, Normed::Patches)?,
        })
    }

    /// `[1, H, W, 3]` to `[1, tokens, D]`.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let grid = patch_grid(pixels, self.patch);
        let patches = self.patches.forward(pixels)?;
        self.merger.forward(&self.stack.forward(&patches, grid)?, grid)
    }
}
