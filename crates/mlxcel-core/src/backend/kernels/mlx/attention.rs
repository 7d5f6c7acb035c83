//! Attention in MLX's own operations: fused where MLX offers that, and spelt out where not.

use std::ops::Range;

use mlx_rs::fast::{self, ScaledDotProductAttentionMask as Mask};
use mlx_rs::{Array, ops};

use crate::Result;
use crate::backend::ops::{cast, count_to, join, narrow, scalar, scale, soft_cap};
use crate::backend::{AttentionOptions, Matrix, Visible, ffi};

/// The most queries that attend to a quantised KV cache directly. For more, dequantising the cache
/// takes less memory than their scores would.
const FEW_QUERIES: i32 = 16;

/// Returns `[B, H, L, Dv]`.
pub(super) fn run(
    queries: &Array,
    kv: &[Matrix; 2],
    options: &AttentionOptions,
    visible: Visible,
) -> Result<Array> {
    let [keys, values] = kv;
    if options.soft_cap.is_some() || (keys.packing.is_some() && queries.dim(2) <= FEW_QUERIES) {
        return unfused(queries, kv, options, visible);
    }
    let keys = keys.to_floats(queries.dtype())?;
    let values = values.to_floats(queries.dtype())?;
    let fused = |mask: Option<Mask>| {
        let AttentionOptions { scale, sinks, .. } = options;
        fast::scaled_dot_product_attention(queries, &keys, &values, *scale, mask, sinks.as_ref())
    };
    if queries.dim(2) > 1 && is_causal(visible, keys.dim(2)) {
        return Ok(fused(Some(Mask::Causal))?);
    }
    Ok(fused(mask(visible, keys.dim(2))?.as_ref().map(Mask::Array))?)
}

fn is_causal(visible: Visible, key_count: i32) -> bool {
    let Visible::Ranges(ranges, _) = visible else {
        return false;
    };
    ranges.iter().rev().zip(0..).all(|(keys, back)| *keys == (0..key_count - back))
}

/// True where a query sees a key, or `None` if that is everywhere.
fn mask(visible: Visible, key_count: i32) -> Result<Option<Array>> {
    let ranges = match visible {
        Visible::Mask(mask) => return Ok(Some(mask.clone())),
        Visible::Ranges(ranges, _) => ranges,
    };
    if ranges.iter().all(|keys| *keys == (0..key_count)) {
        return Ok(None);
    }
    let column = |bound: fn(&Range<i32>) -> i32| {
        Array::from_iter(ranges.iter().map(|keys| bound(keys) as u32), &[ranges.len() as i32, 1])
    };
    let keys = count_to(key_count);
    Ok(Some(keys.ge(column(|keys| keys.start))?.logical_and(keys.lt(column(|keys| keys.end))?)?))
}

/// MLX's fused attention has no soft cap, and takes no quantised KV cache.
fn unfused(
    queries: &Array,
    [keys, values]: &[Matrix; 2],
    options: &AttentionOptions,
    visible: Visible,
) -> Result<Array> {
    let (batch, heads, length) = (queries.dim(0), queries.dim(1), queries.dim(2));
    let (key_heads, key_count) = (keys.values.dim(1), keys.values.dim(2));
    // The query heads that share a key head become rows of one matmul.
    let by_key_head = |x: &Array| x.reshape(&[batch, key_heads, -1, x.dim(3)]);
    let scores = matmul(&by_key_head(&scale(queries, options.scale)?)?, keys, true)?;
    let mut scores = scores.reshape(&[batch, heads, length, key_count])?;
    if let Some(cap) = options.soft_cap {
        scores = soft_cap(&scores, cap)?;
    }
    if let Some(mask) = mask(visible, key_count)? {
        scores = ops::select(mask, &scores, scalar(f32::NEG_INFINITY, &scores)?)?;
    }
    if let Some(sinks) = &options.sinks {
        let sinks = cast(sinks, scores.dtype())?.reshape(&[heads, 1, 1])?;
        scores = join(&[scores, ops::broadcast_to(sinks, &[batch, heads, length, 1])?], -1)?;
    }
    let probabilities = narrow(&ops::softmax_axis(scores, -1, true)?, -1, 0..key_count)?;
    Ok(matmul(&by_key_head(&probabilities)?, values, false)?
        .reshape(&[batch, heads, length, -1])?)
}

fn matmul(x: &Array, matrix: &Matrix, transposed: bool) -> Result<Array> {
    match &matrix.packing {
        Some(packing) => ffi::quantized_matmul(x, &matrix.values, packing, transposed),
        None if transposed => Ok(x.matmul(matrix.values.swap_axes(-1, -2)?)?),
        None => Ok(x.matmul(&matrix.values)?),
    }
}
