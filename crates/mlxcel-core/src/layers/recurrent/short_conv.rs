//! The causal convolution over a few tokens that recurrent layers start with.

use mlx_rs::{Array, Dtype, ops};

use crate::backend::ops::{cast, join, narrow, plus, split};
use crate::backend::{Activation, Kernels, Optimization, activate};
use crate::layers::basic::bytes_per_value;
use crate::lora::LoraRows;
use crate::step::Recurrence;
use crate::{Result, Weights};

/// A causal depthwise convolution of size `K` over `C` channels. Its state is the last `K − 1`
/// inputs, `[B, K − 1, C]`.
pub(crate) struct ShortConv {
    /// The weights, `[C, K, 1]`.
    pub taps: Array,
    /// For a decode step with MLX's operations: the taps of the state, `[C, K − 1, 1]`, and the tap of
    /// the new token, `[C]` in `f32`.
    token_taps: Option<[Array; 2]>,
    bias: Option<Array>,
    kernels: &'static dyn Kernels,
}

impl ShortConv {
    pub fn load(weights: &Weights, channels: i32, size: i32, bias: bool) -> Result<Self> {
        let taps = load_taps(weights, channels, size)?;
        Self::new(taps, bias.then(|| weights.tensor("bias", &[channels])).transpose()?, weights)
    }

    /// One convolution of `channels` without a bias, from `parts` that have equal shares of them.
    pub fn joined(parts: &[Weights], channels: i32, size: i32) -> Result<Self> {
        let taps = parts.iter().map(|part| load_taps(part, channels / parts.len() as i32, size));
        Self::new(join(&taps.collect::<Result<Vec<_>>>()?, 0)?, None, &parts[0])
    }

    /// A convolution without a bias whose `size` taps lie `dilation` tokens apart.
    pub fn dilated(weights: &Weights, channels: i32, size: i32, dilation: i32) -> Result<Self> {
        // The first zeros are dropped, but for one that keeps the state from being empty.
        let spread = ops::pad(
            &load_taps(weights, channels, size)?,
            &[(0, 0), (0, 0), (dilation - 1, 0)],
            None,
            None,
        )?;
        let first = dilation - 1 - i32::from(size == 1);
        Self::new(
            narrow(&spread.reshape(&[channels, -1, 1])?, 1, first..size * dilation)?
                .contiguous()?,
            None,
            weights,
        )
    }

    pub(super) fn new(taps: Array, bias: Option<Array>, weights: &Weights) -> Result<Self> {
        let size = taps.dim(1);
        let mut token_taps = None;
        if weights.kernels().is_mlx() && size > 1 && Optimization::EarlyConvolution.is_on() {
            let [earlier, last] = split(&taps, 1, [size - 1, 1])?;
            token_taps =
                Some([earlier.contiguous()?, cast(&last, Dtype::Float32)?.reshape(&[-1])?]);
        }
        Ok(Self { taps, token_taps, bias, kernels: weights.kernels() })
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
        if let (Some(activation), Some([earlier, last]), 1) =
            (activation, &self.token_taps, x.dim(1))
        {
            // Convolving the state alone waits for nothing, so the new token waits for one launch.
            let sums = self.kernels.depthwise_conv(state, earlier)?;
            let optional = [self.bias.as_ref(), Some(x), Some(last)];
            let [convolved] = self.kernels.elementwise(activation, [&sums], optional, finish)?;
            return Ok([convolved, join(&[narrow(state, 1, 1..state.dim(1))?, x.clone()], 1)?]);
        }
        let padded = join(&[state.clone(), x.clone()], 1)?;
        let sums = self.kernels.depthwise_conv(&padded, &self.taps)?;
        let bias = self.bias.as_ref();
        let [convolved] = match activation {
            Some(activation) if self.kernels.is_mlx() => {
                self.kernels.elementwise(activation, [&sums], [bias, None, None], finish)?
            }
            Some(activation) => [self.kernels.activate(activation, &plus(sums, bias)?, None)?],
            None => [plus(sums, bias)?],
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

impl Recurrence for ShortConv {
    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        Ok(vec![Self::initial(self, batch)?])
    }

    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        _lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)> {
        let [convolved, recent] = self.forward(&inputs[0], &state[0], None)?;
        Ok((convolved, vec![recent]))
    }
}

pub(super) fn load_taps(weights: &Weights, channels: i32, size: i32) -> Result<Array> {
    // PyTorch's and MLX's layouts differ only in where the axis of length 1 is.
    let channels_last = weights.shape_of("weight").is_some_and(|shape| shape.last() == Some(&1));
    let stored = if channels_last { [channels, size, 1] } else { [channels, 1, size] };
    Ok(weights.tensor("weight", &stored)?.reshape(&[channels, size, 1])?)
}

/// `activation(sums + x · tap + bias)`, in the type of `sums`.
fn finish(
    activation: Activation,
    [sums]: [&Array; 1],
    [bias, x, tap]: [Option<&Array>; 3],
) -> Result<[Array; 1]> {
    let newest = x.zip(tap).map(|(x, tap)| x.multiply(tap)).transpose()?;
    let total = plus(plus(sums.clone(), newest.as_ref())?, bias)?;
    Ok([cast(&activate(activation, &total)?, sums.dtype())?])
}
