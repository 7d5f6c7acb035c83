//! A convolution along time, as one matmul.

use mlx_rs::{Array, ops};

use super::Linear;
use crate::backend::ops::join;
use crate::lora::NO_LORA;
use crate::{Result, Weights};

/// A convolution over `[1, L, C]`, padded with zeros by half its size.
pub struct Conv1d {
    /// Takes the frames under the kernel, one after another.
    linear: Linear,
    size: i32,
    stride: i32,
}

impl Conv1d {
    /// Loads the weight, in PyTorch's layout or in MLX's, and the bias. `size` must be odd.
    pub fn load(
        weights: &Weights,
        [inputs, outputs]: [i32; 2],
        size: i32,
        stride: i32,
    ) -> Result<Self> {
        let channels_last = [outputs, size, inputs];
        let weight = if weights.shape_of("weight").is_some_and(|shape| shape == channels_last) {
            weights.lazy_floats("weight", &channels_last)?
        } else {
            weights.lazy_floats("weight", &[outputs, inputs, size])?.swap_axes(1, 2)?
        };
        let bias = Some(weights.tensor("bias", &[outputs])?);
        let linear = Linear::from_floats(weight.reshape(&[outputs, -1])?, bias, weights)?;
        Ok(Self { linear, size, stride })
    }

    /// `[1, L, C]` to `[1, ⌈L / stride⌉, outputs]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        let (length, channels) = (x.dim(1), x.dim(2));
        let padding = ops::zeros_dtype(&[1, self.size / 2, channels], x.dtype())?;
        let padded = join(&[padding.clone(), x.clone(), padding], 1)?;
        // Neighbouring frames are neighbours in memory, so each row of the matmul is a view.
        let shape = [1, (length - 1) / self.stride + 1, self.size * channels];
        let step = i64::from(self.stride * channels);
        let rows = padded.as_strided(&shape[..], &[step * i64::from(shape[1]), step, 1][..], 0)?;
        self.linear.forward(&rows, NO_LORA)
    }
}
