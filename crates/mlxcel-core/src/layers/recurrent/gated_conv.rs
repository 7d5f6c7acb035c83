//! LFM2's mixer: a short convolution with a gate on each side.

use mlx_rs::Array;

use super::short_conv::ShortConv;
use crate::backend::ops::split;
use crate::layers::basic::{Layer, Linear};
use crate::{Config, Result, StateSize, Step, Weights};

/// LFM2's gated convolution: `output(after · conv(before · values))`. One linear layer makes
/// `before`, `after` and `values` from the input.
pub struct GatedConv {
    input: Linear,
    conv: ShortConv,
    output: Linear,
}

impl GatedConv {
    /// Loads `in_proj`, `conv` and `out_proj`.
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let bias = config.flag("conv_bias")?;
        let size = config.count("conv_L_cache")?;
        if size < 2 {
            return Err(config.unsupported("conv_L_cache"));
        }
        Ok(Self {
            input: Linear::load(&weights.at("in_proj"), width, 3 * width, bias)?,
            conv: ShortConv::load(&weights.at("conv"), width, size, bias)?,
            output: Linear::load(&weights.at("out_proj"), width, width, bias)?,
        })
    }
}

impl Layer for GatedConv {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let [before, after, values] =
            split(&self.input.forward(x, &step.lora())?, -1, [x.dim(-1); 3])?;
        let convolved = step.recur(&self.conv, &[before.multiply(values)?])?;
        self.output.forward(&step.output_rows(&after)?.multiply(convolved)?, &step.lora())
    }

    fn states(&self) -> Vec<StateSize> {
        vec![StateSize::fixed(self.conv.state_bytes())]
    }
}
