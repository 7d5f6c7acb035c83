//! The heavy operations on `mlxcel-cpu`.

use std::ops::Range;
use std::sync::LazyLock;

use mlx_rs::{Array, Dtype};
use mlxcel_cpu::{Affine, Cpu, Weight};

use super::stock::Stock;
use super::{Kernels, Rotation, Scan};
use crate::Result;
use crate::layers::Activation;
use crate::ops::count_to;
use crate::weights::Matrix;

pub(super) struct OnCpu(Cpu);

pub(super) fn detect() -> Option<&'static OnCpu> {
    static DETECTED: LazyLock<Option<OnCpu>> = LazyLock::new(|| Cpu::detect().map(OnCpu));
    DETECTED.as_ref()
}

/// `None` for the floating-point quantisation modes, which are left to MLX.
fn readable(matrix: &Matrix) -> Option<Weight<'_>> {
    let affine = match &matrix.packing {
        None => None,
        Some(packing) => Some(Affine {
            scales: &packing.scales,
            biases: packing.biases.as_ref()?,
            bits: packing.format.bits,
            group: packing.format.group,
        }),
    };
    Some(Weight { values: &matrix.values, affine })
}

impl Kernels for OnCpu {
    fn threads(&self) -> Option<usize> {
        Some(mlxcel_cpu::threads())
    }

    fn fastest_dtype(&self, _checkpoint: Dtype) -> Dtype {
        Dtype::Float32
    }

    fn weight_dtype(&self, stored: Dtype, _activations: Dtype) -> Dtype {
        stored
    }

    fn linear(&self, x: &Array, matrix: &Matrix) -> Result<Array> {
        let Some(weight) = readable(matrix) else {
            return Stock.linear(x, matrix);
        };
        let heads = match *matrix.values.shape() {
            [heads, _, _] => {
                Some(mlx_rs::ops::broadcast_to(count_to(heads).expand_dims(1)?, &x.shape()[..3])?)
            }
            _ => None,
        };
        Ok(self.0.linear(x, weight, heads.as_ref())?)
    }

    fn chosen_linear(
        &self,
        x: &Array,
        matrix: &Matrix,
        choices: &Array,
        sorted: bool,
    ) -> Result<Array> {
        match readable(matrix) {
            Some(weight) => Ok(self.0.linear(x, weight, Some(choices))?),
            None => Stock.chosen_linear(x, matrix, choices, sorted),
        }
    }

    fn rms_norm(&self, x: &Array, weight: Option<&Array>, epsilon: f32) -> Result<Array> {
        Ok(self.0.rms_norm(x, weight, epsilon)?)
    }

    fn layer_norm(
        &self,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        epsilon: f32,
    ) -> Result<Array> {
        Ok(self.0.layer_norm(x, weight, bias, epsilon)?)
    }

    fn activate(&self, activation: Activation, x: &Array, factor: Option<&Array>) -> Result<Array> {
        let activation = match activation {
            Activation::Silu => mlxcel_cpu::Activation::Silu,
            Activation::Gelu => mlxcel_cpu::Activation::Gelu,
            Activation::GeluTanh => mlxcel_cpu::Activation::GeluTanh,
            Activation::SquaredRelu => mlxcel_cpu::Activation::SquaredRelu,
        };
        Ok(self.0.activate(activation, x, factor)?)
    }

    fn rope(&self, x: &Array, rotation: &Rotation, position: i32) -> Result<Array> {
        Ok(self.0.rope(x, rotation.frequencies.clone(), rotation.interleaved, position)?)
    }

    fn attention(
        &self,
        qkv: [&Array; 3],
        scale: f32,
        soft_cap: Option<f32>,
        visible: &[Range<i32>],
    ) -> Result<Array> {
        Ok(self.0.attention(qkv, scale, soft_cap, visible)?)
    }

    fn depthwise_conv(&self, x: &Array, taps: &Array) -> Result<Array> {
        Ok(self.0.depthwise_conv(x, taps)?)
    }

    fn selective_scan(&self, Scan { x, dt, a, b, c }: &Scan, state: &Array) -> Result<[Array; 2]> {
        Ok(self.0.selective_scan([x, dt, a, b, c, state])?)
    }

    fn log_sum_exp(&self, x: &Array) -> Result<Array> {
        Ok(self.0.log_sum_exp(x)?)
    }

    fn nucleus_floor(&self, logprobs: &Array, mass: f32) -> Result<Array> {
        Ok(self.0.nucleus_floor(logprobs, mass)?)
    }
}
