//! The heavy operations on `mlxcel-cpu`.

use std::sync::LazyLock;

use mlx_rs::{Array, Dtype};
use mlxcel_cpu::{Affine, Cpu, Weight};

use super::{
    Activation, AttentionOptions, Delta, Filter, Kernels, MlxKernels, Positions, Rotation, Scan,
    Visible,
};
use crate::Result;
use crate::matrix::Matrix;
use crate::ops::{cast, count_to};

pub(super) struct OnCpu {
    pub cpu: Cpu,
    /// Whether activations may be rounded to 8 bits for a product with 4-bit weights.
    pub may_round: bool,
}

pub(super) fn detect(may_round: bool) -> Option<&'static OnCpu> {
    static DETECTED: LazyLock<Option<[OnCpu; 2]>> = LazyLock::new(|| {
        Cpu::detect().map(|cpu| [false, true].map(|may_round| OnCpu { cpu, may_round }))
    });
    Some(&DETECTED.as_ref()?[usize::from(may_round)])
}

impl OnCpu {
    /// `None` for the floating-point quantisation modes, which are left to MLX.
    fn readable<'a>(&self, matrix: &'a Matrix) -> Option<Weight<'a>> {
        let affine = match &matrix.packing {
            None => None,
            Some(packing) => Some(Affine {
                scales: &packing.scales,
                biases: packing.biases.as_ref()?,
                bits: packing.format.bits,
                group: packing.format.group,
                may_round: self.may_round,
            }),
        };
        Some(Weight { values: &matrix.values, affine })
    }
}

impl Kernels for OnCpu {
    fn name(&self) -> &'static str {
        self.cpu.name()
    }

    fn threads(&self) -> Option<usize> {
        Some(mlxcel_cpu::threads())
    }

    fn is_mlx(&self) -> bool {
        false
    }

    fn fastest_dtype(&self, _checkpoint: Dtype) -> Dtype {
        Dtype::Float32
    }

    fn weight_dtype(&self, stored: Dtype, _activations: Dtype) -> Dtype {
        stored
    }

    fn linear(&self, x: &Array, matrix: &Matrix) -> Result<Array> {
        let Some(weight) = self.readable(matrix) else {
            return MlxKernels.linear(x, matrix);
        };
        let heads = match *matrix.values.shape() {
            [heads, _, _] => {
                Some(mlx_rs::ops::broadcast_to(count_to(heads).expand_dims(1)?, &x.shape()[..3])?)
            }
            _ => None,
        };
        Ok(self.cpu.linear(x, weight, None, heads.as_ref())?)
    }

    fn biased_linear(&self, x: &Array, matrix: &Matrix, bias: &Array) -> Result<Array> {
        match self.readable(matrix) {
            Some(weight) => Ok(self.cpu.linear(x, weight, Some(bias), None)?),
            None => MlxKernels.biased_linear(x, matrix, bias),
        }
    }

    fn chosen_linear(
        &self,
        x: &Array,
        matrix: &Matrix,
        choices: &Array,
        sorted: bool,
    ) -> Result<Array> {
        match self.readable(matrix) {
            Some(weight) => Ok(self.cpu.linear(x, weight, None, Some(choices))?),
            None => MlxKernels.chosen_linear(x, matrix, choices, sorted),
        }
    }

    fn rms_norm(&self, x: &Array, weight: Option<&Array>, epsilon: f32) -> Result<Array> {
        Ok(self.cpu.rms_norm(x, weight, epsilon)?)
    }

    fn layer_norm(
        &self,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        epsilon: f32,
    ) -> Result<Array> {
        Ok(self.cpu.layer_norm(x, weight, bias, epsilon)?)
    }

    fn activate(&self, activation: Activation, x: &Array, factor: Option<&Array>) -> Result<Array> {
        let activation = match activation {
            Activation::Silu => mlxcel_cpu::Activation::Silu,
            Activation::Gelu => mlxcel_cpu::Activation::Gelu,
            Activation::GeluTanh => mlxcel_cpu::Activation::GeluTanh,
            Activation::QuickGelu => mlxcel_cpu::Activation::QuickGelu,
            Activation::Relu => mlxcel_cpu::Activation::Relu,
            Activation::SquaredRelu => mlxcel_cpu::Activation::SquaredRelu,
            Activation::Sigmoid => mlxcel_cpu::Activation::Sigmoid,
            Activation::ClampedSwiglu { alpha, limit } => {
                mlxcel_cpu::Activation::ClampedSwiglu { alpha, limit }
            }
        };
        Ok(self.cpu.activate(activation, x, factor)?)
    }

    fn rope(&self, x: &Array, rotation: &Rotation, positions: &Positions) -> Result<Array> {
        Ok(self.cpu.rope(
            x,
            rotation.frequencies.clone(),
            rotation.interleaved,
            positions.values.clone(),
        )?)
    }

    fn attention(
        &self,
        queries: &Array,
        seen: &[Matrix; 2],
        options: &AttentionOptions,
        visible: Visible,
    ) -> Result<Array> {
        let AttentionOptions { scale, soft_cap, sinks } = options;
        match (seen.each_ref().map(|matrix| self.readable(matrix)), visible) {
            ([Some(keys), Some(values)], Visible::Ranges(visible)) => {
                let seen = [keys, values];
                Ok(self.cpu.attention(queries, seen, *scale, *soft_cap, sinks.as_ref(), visible)?)
            }
            _ => MlxKernels.attention(queries, seen, options, visible),
        }
    }

    fn conv2d(&self, x: &Array, weight: &Array, stride: i32) -> Result<Array> {
        Ok(self.cpu.conv2d(x, weight, stride)?)
    }

    fn argmax(&self, x: &Array) -> Result<Array> {
        Ok(self.cpu.argmax(x)?)
    }

    fn depthwise_conv(&self, x: &Array, taps: &Array) -> Result<Array> {
        Ok(self.cpu.depthwise_conv(x, taps)?)
    }

    fn selective_scan(&self, Scan { x, dt, a, b, c }: &Scan, state: &Array) -> Result<[Array; 2]> {
        Ok(self.cpu.selective_scan([x, dt, a, b, c, state])?)
    }

    fn gated_delta(&self, delta: &Delta, state: &Array) -> Result<[Array; 2]> {
        let Delta { queries, keys, values, log_decay, beta } = delta;
        let [y, state] = self.cpu.gated_delta([queries, keys, values, log_decay, beta, state])?;
        Ok([cast(&y, queries.dtype())?, state])
    }

    fn log_sum_exp(&self, x: &Array) -> Result<Array> {
        Ok(self.cpu.log_sum_exp(x)?)
    }

    fn max(&self, x: &Array) -> Result<Array> {
        Ok(self.cpu.max(x)?)
    }

    fn filter_floor(&self, logprobs: &Array, filters: &[Filter]) -> Result<Array> {
        let filters = filters.iter().map(|filter| (filter.top_k, filter.top_p)).collect();
        Ok(self.cpu.filter_floor(logprobs, filters)?)
    }
}
