//! Inkling's short convolutions, which add the last few tokens to each token.

use mlx_rs::{Array, Dtype, ops};

use super::short_conv::{ShortConv, load_taps};
use crate::backend::Kernels;
use crate::backend::ops::{cast, join, narrow, scale};
use crate::layers::basic::Linear;
use crate::lora::LoraRows;
use crate::step::Recurrence;
use crate::{Error, Result, StateSize, Step, Weights};

/// `(x + conv(x)) / √terms`. The sum and the division are folded into the taps. It computes in
/// `f32`, as the model was trained to.
pub(crate) struct TokenMixer {
    conv: ShortConv,
    /// Gives more taps for each token and head, newest first.
    dynamic: Option<Linear>,
    factor: f32,
    kernels: &'static dyn Kernels,
}

impl TokenMixer {
    pub fn load(weights: &Weights, channels: i32, size: i32) -> Result<Self> {
        Self::new(&load_taps(weights, channels, size)?, None, size + 1, weights)
    }

    /// A mixer whose taps also depend on an input of `width`.
    pub fn load_dynamic(
        weights: &Weights,
        [width, channels, heads]: [i32; 3],
        size: i32,
    ) -> Result<Self> {
        let newest_first = weights.tensor("static_weight", &[size, channels])?;
        let taps = newest_first
            .take_axis(Array::from_iter((0..size).rev(), &[size]), 0)?
            .t()
            .expand_dims(2)?;
        let dynamic = Linear::load(&weights.at("weight_proj"), width, heads * size, false)?;
        Self::new(&taps, Some(dynamic), 2 * size + 1, weights)
    }

    fn new(taps: &Array, dynamic: Option<Linear>, terms: i32, weights: &Weights) -> Result<Self> {
        let (size, factor) = (taps.dim(1), (terms as f32).powf(-0.5));
        if size < 2 {
            return Err(Error::model("a short convolution needs at least two taps"));
        }
        let own = Array::from_iter((1..=size).map(|tap| f32::from(tap == size)), &[size, 1]);
        let taps = scale(&cast(taps, Dtype::Float32)?.add(own)?, factor)?;
        let conv = ShortConv::new(taps.contiguous()?, None, weights)?;
        Ok(Self { conv, dynamic, factor, kernels: weights.kernels() })
    }

    pub fn state(&self) -> StateSize {
        StateSize::fixed(self.conv.state_bytes())
    }

    /// Mixes `x`, and returns `f32`. Dynamic taps come from `input`.
    pub fn forward(&self, x: &Array, input: &Array, step: &mut Step) -> Result<Array> {
        let x = cast(x, Dtype::Float32)?;
        match &self.dynamic {
            Some(dynamic) => step.recur(self, &[x, dynamic.forward(input, &step.lora())?]),
            None => step.recur(&self.conv, &[x]),
        }
    }
}

impl Recurrence for TokenMixer {
    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        Ok(vec![self.conv.initial(batch)?])
    }

    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        _lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)> {
        let [fixed, recent] = self.conv.forward(&inputs[0], &state[0], None)?;
        let (batch, length, size) = (fixed.dim(0), fixed.dim(1), self.conv.taps.dim(1));
        let taps = inputs[1].reshape(&[batch, length, -1, size, 1])?;
        let heads = taps.dim(2);
        let padded = join(&[state[0].clone(), inputs[0].clone()], 1)?.reshape(&[
            batch,
            length + size - 1,
            heads,
            -1,
        ])?;
        let earlier = (0..size).rev().map(|first| narrow(&padded, 1, first..first + length));
        let sums = ops::stack(&earlier.collect::<Result<Vec<_>>>()?, 3)?
            .multiply(taps)?
            .sum_axis(3, false)?;
        let [mixed] = self.kernels.elementwise(
            self.factor,
            [&fixed, &sums.flatten(2, 3)?],
            [],
            |factor, [fixed, sums], []| Ok([fixed.add(scale(sums, factor)?)?]),
        )?;
        Ok((mixed, vec![recent]))
    }
}
