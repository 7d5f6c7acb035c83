//! Normalisation over the last axis.

use mlx_rs::{Array, Dtype, ops};

use crate::backend::ops::{cast, scale, split_heads};
use crate::backend::{Before, Kernels};
use crate::{Result, Weights};

/// RMSNorm or LayerNorm.
pub struct Norm {
    weight: Option<Array>,
    bias: Option<Array>,
    /// True for LayerNorm, which subtracts the mean.
    centred: bool,
    epsilon: f32,
    kernels: &'static dyn Kernels,
}

impl Norm {
    /// RMSNorm: `x / rms(x) · w`.
    pub fn rms(weights: &Weights, width: i32, epsilon: f32) -> Result<Self> {
        Ok(Self::new(weights.tensor("weight", &[width])?, epsilon, weights))
    }

    /// RMSNorm without a weight: `x / rms(x)`.
    pub fn weightless(weights: &Weights, epsilon: f32) -> Self {
        Self { weight: None, bias: None, centred: false, epsilon, kernels: weights.kernels() }
    }

    /// L2 normalisation: `x / |x|`.
    pub(crate) fn unit_length(
        weights: &Weights,
        width: i32,
        epsilon: f32,
        dtype: Dtype,
    ) -> Result<Self> {
        let ones = ops::ones_dtype(&[width], dtype)?;
        let weight = scale(&ones, (width as f32).powf(-0.5))?;
        weights.evaluate([&weight])?;
        Ok(Self::new(weight, epsilon / width as f32, weights))
    }

    /// Gemma's RMSNorm: `x / rms(x) · (1 + w) · gain`.
    pub fn rms_plus_one(weights: &Weights, width: i32, epsilon: f32, gain: f32) -> Result<Self> {
        let weight =
            weights.tensor_as("weight", &[width], Dtype::Float32)?.add(Array::from_f32(1.0))?;
        Ok(Self::new(cast(&scale(&weight, gain)?, weights.dtype())?, epsilon, weights))
    }

    /// LayerNorm: `(x − mean) / deviation · w + b`.
    pub fn layer(weights: &Weights, width: i32, epsilon: f32, bias: bool) -> Result<Self> {
        let bias = bias.then(|| weights.tensor("bias", &[width])).transpose()?;
        Ok(Self { bias, centred: true, ..Self::rms(weights, width, epsilon)? })
    }

    pub(crate) fn new(weight: Array, epsilon: f32, weights: &Weights) -> Self {
        Self {
            weight: Some(weight),
            bias: None,
            centred: false,
            epsilon,
            kernels: weights.kernels(),
        }
    }

    /// The kernels that it runs on.
    pub(crate) fn kernels(&self) -> &'static dyn Kernels {
        self.kernels
    }

    /// This norm as the first step of a fused linear layer. Only a plain RMSNorm can be one.
    pub(crate) fn as_fused(&self) -> Option<Before<'_>> {
        let weight = self.weight.as_ref().filter(|_| !self.centred)?;
        Some(Before::RmsNorm(weight, self.epsilon))
    }

    /// The weight and the epsilon, if this is an RMSNorm.
    pub(crate) fn as_rms(&self) -> Option<(Option<&Array>, f32)> {
        (!self.centred).then_some((self.weight.as_ref(), self.epsilon))
    }

    /// Normalises the last axis of `x`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        match &self.weight {
            Some(weight) if self.centred => {
                self.kernels.layer_norm(x, weight, self.bias.as_ref(), self.epsilon)
            }
            weight => self.kernels.rms_norm(x, weight.as_ref(), self.epsilon),
        }
    }
}

/// `norm(x)`, or `x` if there is no norm.
pub(crate) fn normed(x: &Array, norm: Option<&Norm>) -> Result<Array> {
    norm.map_or_else(|| Ok(x.clone()), |norm| norm.forward(x))
}

/// `[B, L, H · D]` as `[B, H, L, D]`, with `norm` on each head.
pub(crate) fn normed_heads(x: &Array, heads: i32, norm: Option<&Norm>) -> Result<Array> {
    match norm {
        // Metal's norm would copy heads that are transposed already, and its RoPE would copy again.
        Some(norm) if x.dim(1) > 1 => {
            Ok(norm.forward(&x.reshape(&[x.dim(0), x.dim(1), heads, -1])?)?.swap_axes(1, 2)?)
        }
        _ => normed(&split_heads(x, heads)?, norm),
    }
}
