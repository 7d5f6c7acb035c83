//! DFlash 2's convolutions, whose taps depend on the token.

use mlx_rs::Array;

use crate::backend::ops::{join, select_rows, split};
use crate::cache::zeros;
use crate::layers::basic::{Layer, Linear};
use crate::{Config, Result, Step, Weights};

/// Two causal convolutions within a block: one before a layer, and one after it.
///
/// A tap is a stored weight for each channel, plus one for each group of channels that is projected
/// from the layer's input.
pub struct BlockConv {
    /// For each convolution, `[taps, groups, channels in each]`.
    stored_taps: [Array; 2],
    projection: Linear,
}

impl BlockConv {
    /// Loads `base_kernel` and `kernel_projection`.
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let taps = config.count("conv_kernel_size")?;
        let group_size = config.size("conv_group_size")?;
        if width % group_size != 0 {
            let complaint = format!("does not divide the hidden size of {width}");
            return Err(config.invalid("conv_group_size", complaint));
        }
        let groups = width / group_size;
        let stored = weights.tensor("base_kernel", &[2, taps, width])?;
        let outputs = groups.saturating_mul(2 * taps);
        Ok(Self {
            stored_taps: split(&stored.reshape(&[-1, groups, group_size])?, 0, [taps; 2])?,
            projection: Linear::load(&weights.at("kernel_projection"), width, outputs, false)?,
        })
    }

    /// Runs `body` on `x`, `[1, L, D]`, between the two convolutions.
    pub(super) fn around(&self, body: &dyn Layer, x: &Array, step: &mut Step) -> Result<Array> {
        let [before, after] = &self.stored_taps;
        let (taps, groups) = (before.dim(0), before.dim(1));
        let projected = self.projection.forward(x, &step.lora())?;
        let [first, second] = split(&projected.reshape(&[-1, 2 * taps, groups, 1])?, 1, [taps; 2])?;
        let output = body.forward(&convolve(x, &first.add(before)?, step)?, step)?;
        convolve(&output, &second.add(after)?, step)
    }
}

/// `taps` is `[L, taps, groups, channels in each]`, and tap `k` weighs the row `k` before its own.
fn convolve(x: &Array, taps: &Array, step: &Step) -> Result<Array> {
    let (rows, count) = (x.dim(1), taps.dim(1));
    // A tap that reaches before its block finds a row of zeros, which follows the last row.
    let padded = join(&[x.clone(), zeros(&[1, 1, x.dim(2)], x)?], 1)?;
    let places = step.segments().iter().flat_map(|segment| 0..segment.length as i32);
    let sources = (0..).zip(places).flat_map(|(row, place)| {
        (0..count).map(move |tap| if tap <= place { row - tap } else { rows })
    });
    let inputs = select_rows(&padded, 1, &Vec::from_iter(sources))?.reshape(taps.shape())?;
    Ok(inputs.multiply(taps)?.sum_axis(1, false)?.reshape(x.shape())?)
}
