//! Normalisation over the last axis.

use mlx_rs::{Array, Dtype};

use crate::kernels::Kernels;
use crate::ops::{cast, scale};
use crate::{Result, Weights};

/// RMS or layer normalisation.
pub struct Norm {
    weight: Option<Array>,
    bias: Option<Array>,
    centred: bool,
    epsilon: f32,
    kernels: &'static dyn Kernels,
}

impl Norm {
    /// `x / rms(x) · w`.
    pub fn rms(weights: &Weights, width: i32, epsilon: f32) -> Result<Self> {
        Ok(Self::new(weights.tensor("weight", &[width])?, epsilon, weights))
    }

    /// `x / rms(x)`.
    pub fn weightless(weights: &Weights, epsilon: f32) -> Self {
        Self { weight: None, bias: None, centred: false, epsilon, kernels: weights.kernels() }
    }

    /// `x / rms(x) · (1 + w) · gain`.
    pub fn rms_plus_one(weights: &Weights, width: i32, epsilon: f32, gain: f32) -> Result<Self> {
        let weight =
            weights.tensor_as("weight", &[width], Dtype::Float32)?.add(Array::from_f32(1.0))?;
        Ok(Self::new(cast(&scale(&weight, gain)?, weights.dtype())?, epsilon, weights))
    }

    /// `(x − mean) / deviation · w + b`.
    pub fn layer(weights: &Weights, width: i32, epsilon: f32, bias: bool) -> Result<Self> {
        let bias = bias.then(|| weights.tensor("bias", &[width])).transpose()?;
        Ok(Self { bias, centred: true, ..Self::rms(weights, width, epsilon)? })
    }

    fn new(weight: Array, epsilon: f32, weights: &Weights) -> Self {
        Self {
            weight: Some(weight),
            bias: None,
            centred: false,
            epsilon,
            kernels: weights.kernels(),
        }
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        match &self.weight {
            Some(weight) if self.centred => {
                self.kernels.layer_norm(x, weight, self.bias.as_ref(), self.epsilon)
            }
            weight => self.kernels.rms_norm(x, weight.as_ref(), self.epsilon),
        }
    }
}
