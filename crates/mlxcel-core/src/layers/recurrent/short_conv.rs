//! The causal convolution over a few tokens that recurrent layers start with.

use mlx_rs::{Array, ops};

use crate::backend::ops::{join, narrow};
use crate::backend::{Activation, Kernels};
use crate::layers::basic::bytes_per_value;
use crate::{Result, Weights};

/// A causal depthwise convolution of size `K` over `C` channels. Its state is the last `K − 1`
/// inputs, `[B, K − 1, C]`.
pub(super) struct ShortConv {
    /// The weights, `[C, K, 1]`.
    pub taps: Array,
    bias: Option<Array>,
    kernels: &'static dyn Kernels,
}

impl ShortConv {
    pub fn load(weights: &Weights, channels: i32, size: i32, bias: bool) -> Result<Self> {
        // PyTorch's and MLX's layouts differ only in where the axis of length 1 is.
        let channels_last =
            weights.shape_of("weight").is_some_and(|shape| shape.last() == Some(&1));
        let stored = if channels_last { [channels, size, 1] } else { [channels, 1, size] };
        Ok(Self {
            taps: weights.tensor("weight", &stored)?.reshape(&[channels, size, 1])?,
            bias: bias.then(|| weights.tensor("bias", &[channels])).transpose()?,
            kernels: weights.kernels(),
        })
    }

    pub fn initial(&self, batch: i32) -> Result<Array> {
        Ok(ops::zeros_dtype(&[batch, self.taps.dim(1) - 1, self.taps.dim(0)], self.taps.dtype())?)
    }

    /// Convolves `[B, L, C]`, and applies the `activation` if there is one. Returns an output of the
    /// same shape, and the next state.
    pub fn forward(
        &self,
        x: &Array,
        state: &Array,
        activation: Option<Activation>,
    ) -> Result<[Array; 2]> {
        let padded = join(&[state.clone(), x.clone()], 1)?;
        let sums = self.kernels.depthwise_conv(&padded, &self.taps)?;
        let convolved = match (activation, &self.bias) {
            (Some(activation), Some(bias)) => {
                self.kernels.activate_biased(activation, &sums, bias)?
            }
            (Some(activation), None) => self.kernels.activate(activation, &sums, None)?,
            (None, Some(bias)) => sums.add(bias)?,
            (None, None) => sums,
        };
        let recent = x.dim(1)..padded.dim(1);
        // A view of a long input would keep all of it alive in the cache, so the state is copied.
        let state = match x.dim(1) {
            1 => narrow(&padded, 1, recent)?,
            _ => padded.take_axis(Array::from_iter(recent, &[state.dim(1)]), 1)?,
        };
        Ok([convolved, state])
    }

    pub fn state_bytes(&self) -> u64 {
        let values = self.taps.dim(0) as u64 * (self.taps.dim(1) as u64 - 1);
        values * bytes_per_value(self.taps.dtype())
    }
}
