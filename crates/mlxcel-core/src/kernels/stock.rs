//! The heavy operations in MLX's own terms. This is what Metal runs.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::ops::Range;

use mlx_rs::fast::{self, ScaledDotProductAttentionMask as Mask};
use mlx_rs::{Array, Dtype, ops};

use super::{Kernels, Rotation, Scan, scan};
use crate::layers::Activation;
use crate::ops::{cast, count_to, merge_heads, scalar, scale, soft_cap};
use crate::weights::Matrix;
use crate::{Result, device, ffi};

pub(super) struct Stock;

impl Kernels for Stock {
    fn threads(&self) -> Option<usize> {
        None
    }

    fn fastest_dtype(&self, checkpoint: Dtype) -> Dtype {
        checkpoint
    }

    fn weight_dtype(&self, _stored: Dtype, activations: Dtype) -> Dtype {
        activations
    }

    fn linear(&self, x: &Array, weight: &Matrix) -> Result<Array> {
        match &weight.packing {
            Some(packing) => ffi::quantized_matmul(x, weight, packing),
            None => Ok(x.matmul(weight.values.swap_axes(-1, -2)?)?),
        }
    }

    fn chosen_linear(
        &self,
        x: &Array,
        weight: &Matrix,
        choices: &Array,
        sorted: bool,
    ) -> Result<Array> {
        if let Some(packing) = &weight.packing {
            return ffi::gather_qmm(x, weight, packing, choices, sorted);
        }
        // MLX's CPU build has this operation in f32 only.
        let dtype = if device::IS_METAL { x.dtype() } else { Dtype::Float32 };
        let stack = cast(&weight.values, dtype)?.swap_axes(-1, -2)?;
        cast(&ops::gather_mm(cast(x, dtype)?, stack, None, choices, sorted)?, x.dtype())
    }

    fn rms_norm(&self, x: &Array, weight: Option<&Array>, epsilon: f32) -> Result<Array> {
        Ok(fast::rms_norm(x, weight, epsilon)?)
    }

    fn layer_norm(
        &self,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        epsilon: f32,
    ) -> Result<Array> {
        Ok(fast::layer_norm(x, weight, bias, epsilon)?)
    }

    fn activate(&self, activation: Activation, x: &Array, factor: Option<&Array>) -> Result<Array> {
        let gate = match activation {
            Activation::Silu => ops::sigmoid(x)?,
            Activation::Gelu => {
                scale(&ops::erf(scale(x, FRAC_1_SQRT_2)?)?.add(scalar(1.0, x)?)?, 0.5)?
            }
            Activation::GeluTanh => {
                // (1 + tanh z) / 2 is the sigmoid of 2z.
                let slope = 2.0 * FRAC_2_PI.sqrt();
                let polynomial = scale(&x.square()?, 0.044_715 * slope)?.add(scalar(slope, x)?)?;
                ops::sigmoid(x.multiply(polynomial)?)?
            }
            Activation::SquaredRelu => ops::maximum(x, scalar(0.0, x)?)?,
        };
        let activated = x.multiply(gate)?;
        Ok(match factor {
            Some(factor) => activated.multiply(factor)?,
            None => activated,
        })
    }

    fn rope(&self, x: &Array, rotation: &Rotation, position: i32) -> Result<Array> {
        let width = 2 * rotation.periods.dim(0);
        Ok(fast::rope(x, width, rotation.interleaved, None, 1.0, position, &rotation.periods)?)
    }

    fn attention(
        &self,
        [queries, keys, values]: [&Array; 3],
        scale: f32,
        cap: Option<f32>,
        visible: &[Range<i32>],
    ) -> Result<Array> {
        let key_count = keys.dim(2);
        let sees_all = visible.iter().all(|keys| *keys == (0..key_count));
        let is_causal =
            visible.iter().rev().zip(0..).all(|(keys, back)| *keys == (0..key_count - back));
        let fused = |mask: Option<Mask>| {
            fast::scaled_dot_product_attention(queries, keys, values, scale, mask, None)
        };
        let attended = match cap {
            None if sees_all => fused(None)?,
            None if is_causal => fused(Some(Mask::Causal))?,
            None => fused(Some(Mask::Array(&mask(visible, key_count)?)))?,
            Some(cap) => {
                let mask = (!sees_all).then(|| mask(visible, key_count)).transpose()?;
                capped_attention([queries, keys, values], scale, cap, mask)?
            }
        };
        merge_heads(&attended)
    }

    fn depthwise_conv(&self, x: &Array, taps: &Array) -> Result<Array> {
        Ok(ops::conv1d(x, taps, 1, 0, 1, x.dim(2))?)
    }

    fn selective_scan(&self, scan: &Scan, state: &Array) -> Result<[Array; 2]> {
        scan::run(scan, state)
    }

    fn log_sum_exp(&self, x: &Array) -> Result<Array> {
        Ok(cast(x, Dtype::Float32)?.logsumexp_axis(-1, true)?)
    }

    fn nucleus_floor(&self, logprobs: &Array, mass: f32) -> Result<Array> {
        let ascending = ops::sort_axis(logprobs, -1)?;
        let held_by_better = ascending.exp()?.cumsum(-1, true, false)?;
        let needed = held_by_better.lt(Array::from_f32(mass))?;
        Ok(ops::select(needed, &ascending, Array::from_f32(f32::INFINITY))?.min_axis(-1, true)?)
    }
}

/// `[L, S]`, true where a query sees a key.
fn mask(visible: &[Range<i32>], key_count: i32) -> Result<Array> {
    let column = |bound: fn(&Range<i32>) -> i32| {
        Array::from_iter(visible.iter().map(|keys| bound(keys) as u32), &[visible.len() as i32, 1])
    };
    let keys = count_to(key_count);
    Ok(keys.ge(column(|keys| keys.start))?.logical_and(keys.lt(column(|keys| keys.end))?)?)
}

/// MLX's fused attention has no soft cap.
fn capped_attention(
    [queries, keys, values]: [&Array; 3],
    factor: f32,
    cap: f32,
    mask: Option<Array>,
) -> Result<Array> {
    let (batch, heads, length) = (queries.dim(0), queries.dim(1), queries.dim(2));
    let grouped =
        scale(queries, factor)?.reshape(&[batch, keys.dim(1), -1, length, queries.dim(3)])?;
    let mut scores = soft_cap(&grouped.matmul(keys.expand_dims(2)?.swap_axes(-1, -2)?)?, cap)?;
    if let Some(mask) = mask {
        scores = ops::select(mask, &scores, scalar(f32::NEG_INFINITY, &scores)?)?;
    }
    let attended = ops::softmax_axis(scores, -1, true)?.matmul(values.expand_dims(2)?)?;
    Ok(attended.reshape(&[batch, heads, length, -1])?)
}
