//! The heavy operations in MLX's own terms. This is what Metal runs.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::ops::Range;

use mlx_rs::fast::{self, ScaledDotProductAttentionMask as Mask};
use mlx_rs::{Array, Dtype, ops};

use super::Activation;
use super::{Kernels, Rotation, Scan, scan};
use crate::matrix::Matrix;
use crate::ops::{cast, count_to, merge_heads, scalar, scale, soft_cap};
use crate::{Result, device, ffi};

pub(crate) struct MlxKernels;

impl Kernels for MlxKernels {
    fn name(&self) -> &'static str {
        "mlx"
    }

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
            Some(packing) => ffi::quantized_matmul(x, &weight.values, packing, true),
            None => Ok(x.matmul(weight.values.swap_axes(-1, -2)?)?),
        }
    }

    fn biased_linear(&self, x: &Array, weight: &Matrix, bias: &Array) -> Result<Array> {
        Ok(match weight.packing {
            Some(_) => self.linear(x, weight)?.add(bias)?,
            None => ops::addmm(bias, x, weight.values.swap_axes(-1, -2)?, None, None)?,
        })
    }

    fn chosen_linear(
        &self,
        x: &Array,
        weight: &Matrix,
        choices: &Array,
        sorted: bool,
    ) -> Result<Array> {
        if let Some(packing) = &weight.packing {
            return ffi::gather_qmm(x, &weight.values, packing, choices, sorted);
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
            Activation::QuickGelu => ops::sigmoid(scale(x, 1.702)?)?,
            Activation::Relu => cast(&x.gt(scalar(0.0, x)?)?, x.dtype())?,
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
            Some(_) => {
                let seen = [keys, values].map(|x| Matrix::dense(x.clone()));
                unfused_attention(queries, &seen, scale, cap, visible)?
            }
        };
        merge_heads(&attended)
    }

    fn packed_attention(
        &self,
        queries: &Array,
        seen: &[Matrix; 2],
        scale: f32,
        cap: Option<f32>,
        visible: &[Range<i32>],
    ) -> Result<Array> {
        /// With more queries, unpacking the cache takes less memory than all their scores would.
        const FEW_QUERIES: usize = 16;
        if visible.len() <= FEW_QUERIES {
            return merge_heads(&unfused_attention(queries, seen, scale, cap, visible)?);
        }
        let (keys, values) =
            (seen[0].to_floats(queries.dtype())?, seen[1].to_floats(queries.dtype())?);
        self.attention([queries, &keys, &values], scale, cap, visible)
    }

    fn conv2d(&self, x: &Array, weight: &Array, stride: i32) -> Result<Array> {
        let (mut x, mut padding) = (x.clone(), weight.dim(1) / 2);
        // MLX's CPU build writes out of bounds where the padding is wider than the picture.
        if x.dim(1).min(x.dim(2)) <= padding {
            let edges = (padding, padding);
            (x, padding) = (ops::pad(&x, &[(0, 0), edges, edges, (0, 0)], None, None)?, 0);
        }
        Ok(ops::conv2d(
            &x,
            weight,
            (stride, stride),
            (padding, padding),
            (1, 1),
            x.dim(3) / weight.dim(3),
        )?)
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

    fn argmax(&self, x: &Array) -> Result<Array> {
        Ok(ops::indexing::argmax_axis(x, -1, true)?)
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

/// MLX's fused attention has no soft cap, and reads no quantised cache.
fn unfused_attention(
    queries: &Array,
    [keys, values]: &[Matrix; 2],
    factor: f32,
    cap: Option<f32>,
    visible: &[Range<i32>],
) -> Result<Array> {
    let (batch, heads, length) = (queries.dim(0), queries.dim(1), queries.dim(2));
    let (key_heads, key_count) = (keys.values.dim(1), keys.values.dim(2));
    let for_each_group = |matrix: &Matrix| matrix.map(|array| Ok(array.expand_dims(2)?));
    let grouped =
        scale(queries, factor)?.reshape(&[batch, key_heads, -1, length, queries.dim(3)])?;
    let mut scores = MlxKernels.linear(&grouped, &for_each_group(keys)?)?;
    if let Some(cap) = cap {
        scores = soft_cap(&scores, cap)?;
    }
    if visible.iter().any(|keys| *keys != (0..key_count)) {
        scores =
            ops::select(mask(visible, key_count)?, &scores, scalar(f32::NEG_INFINITY, &scores)?)?;
    }
    let (shares, values) = (ops::softmax_axis(scores, -1, true)?, for_each_group(values)?);
    let attended = match &values.packing {
        Some(packing) => ffi::quantized_matmul(&shares, &values.values, packing, false)?,
        None => shares.matmul(&values.values)?,
    };
    Ok(attended.reshape(&[batch, heads, length, -1])?)
}
