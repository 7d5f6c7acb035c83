//! Small array operations that return errors where mlx-rs's would panic or promote.

use std::ops::Range;

use mlx_rs::{Array, Dtype};

use crate::Result;
use crate::backend::ffi;

/// `x` in `dtype`.
pub fn cast(x: &Array, dtype: Dtype) -> Result<Array> {
    Ok(if x.dtype() == dtype { x.clone() } else { x.as_dtype(dtype)? })
}

/// A scalar in the type of `like`. An `f32` one would promote half-precision arrays.
pub fn scalar(value: f32, like: &Array) -> Result<Array> {
    // Made on the host, since a cast would cost the device a launch.
    match like.dtype() {
        Dtype::Bfloat16 => Ok(Array::from_slice(&[half::bf16::from_f32(value)], &[])),
        Dtype::Float16 => Ok(Array::from_slice(&[half::f16::from_f32(value)], &[])),
        dtype => cast(&Array::from_f32(value), dtype),
    }
}

/// `x · factor`, in the type of `x`.
pub fn scale(x: &Array, factor: f32) -> Result<Array> {
    Ok(if factor == 1.0 { x.clone() } else { x.multiply(scalar(factor, x)?)? })
}

/// `x + term`, or `x` if there is no such term.
pub fn plus(x: Array, term: Option<&Array>) -> Result<Array> {
    Ok(match term {
        Some(term) => x.add(term)?,
        None => x,
    })
}

/// `cap · tanh(x / cap)`.
pub fn soft_cap(x: &Array, cap: f32) -> Result<Array> {
    scale(&mlx_rs::ops::tanh(x.divide(scalar(cap, x)?)?)?, cap)
}

fn bounds(x: &Array, axis: i32, range: Range<i32>, step: i32) -> ffi::Bounds {
    let axis = axis.rem_euclid(x.ndim() as i32) as usize;
    let mut bounds = [vec![0; x.ndim()], x.shape().to_vec(), vec![1; x.ndim()]];
    (bounds[0][axis], bounds[1][axis], bounds[2][axis]) = (range.start, range.end, step);
    bounds
}

/// The part of `x` within `range` along `axis`, as a view.
pub fn narrow(x: &Array, axis: i32, range: Range<i32>) -> Result<Array> {
    if range == (0..x.dim(axis)) {
        Ok(x.clone())
    } else {
        ffi::slice(x, &bounds(x, axis, range, 1))
    }
}

/// The parts of `x` at `indices` along `axis`: a view if they are consecutive, and otherwise one gather.
pub fn select_rows(x: &Array, axis: i32, indices: &[i32]) -> Result<Array> {
    match *indices {
        [first, ..] if indices.iter().copied().eq(first..first + indices.len() as i32) => {
            narrow(x, axis, first..first + indices.len() as i32)
        }
        _ => Ok(x.take_axis(Array::from_slice(indices, &[indices.len() as i32]), axis)?),
    }
}

/// The `columns`, `[B, N]`, of each sequence's `entries`, `[B, H, S, D]`.
pub fn gather_entries(entries: &Array, columns: &Array) -> Result<Array> {
    Ok(match columns.dim(0) {
        // This copies whole rows, where the other copies value by value.
        1 => entries.take_axis(columns.reshape(&[-1])?, 2)?,
        batch => entries.take_along_axis(columns.reshape(&[batch, 1, -1, 1])?, 2)?,
    })
}

/// Every second element of `range` along `axis`, as a view.
pub fn every_other(x: &Array, axis: i32, range: Range<i32>) -> Result<Array> {
    ffi::slice(x, &bounds(x, axis, range, 2))
}

/// `x` with `update` written along `axis` from `start`. In place if no clone of `x` is alive.
pub fn overwrite(x: &Array, axis: i32, start: i32, update: &Array) -> Result<Array> {
    ffi::slice_update(x, update, &bounds(x, axis, start..start + update.dim(axis), 1))
}

/// Cuts `x` along `axis` into views of the given sizes.
pub fn split<const N: usize>(x: &Array, axis: i32, sizes: [i32; N]) -> Result<[Array; N]> {
    Ok(split_all(x, axis, &sizes)?.try_into().expect("N − 1 cuts make N parts"))
}

/// Like [`split`], for a number of parts that is known only at run time.
pub fn split_all(x: &Array, axis: i32, sizes: &[i32]) -> Result<Vec<Array>> {
    let cuts: Vec<i32> = (1..sizes.len()).map(|part| sizes[..part].iter().sum()).collect();
    Ok(if cuts.is_empty() { vec![x.clone()] } else { x.split_at_indices(&cuts, axis)? })
}

/// Splits an axis that holds `groups` repeats of a pattern of parts with these `sizes`. With two
/// groups and sizes `[2, 1]`, `a a b a a b` becomes `a a a a` and `b b`.
pub fn deinterleave<const N: usize>(
    x: &Array,
    axis: i32,
    groups: i32,
    sizes: [i32; N],
) -> Result<[Array; N]> {
    let axis = axis.rem_euclid(x.ndim() as i32);
    let (before, after) = (&x.shape()[..axis as usize], &x.shape()[axis as usize + 1..]);
    let by_group = x.reshape(&[before, &[groups, -1], after].concat())?;
    let mut parts = split(&by_group, axis + 1, sizes)?;
    for part in &mut parts {
        *part = part.flatten(axis, axis + 1)?.contiguous()?;
    }
    Ok(parts)
}

/// `ln(1 + exp(x))`, in `f32`.
pub fn softplus(x: &Array) -> Result<Array> {
    Ok(mlx_rs::ops::logaddexp(cast(x, Dtype::Float32)?, Array::from_f32(0.0))?)
}

/// Concatenates along `axis`. A single part is not copied.
pub fn join(parts: &[Array], axis: i32) -> Result<Array> {
    match parts {
        [only] => Ok(only.clone()),
        _ => Ok(mlx_rs::ops::concatenate(parts, axis)?),
    }
}

/// `[B, L, H · D]` as `[B, H, L, D]`.
pub fn split_heads(x: &Array, heads: i32) -> Result<Array> {
    Ok(match x.dim(1) {
        // One row needs no transpose, which saves a graph node in each decode step.
        1 => x.reshape(&[x.dim(0), heads, 1, -1])?,
        length => x.reshape(&[x.dim(0), length, heads, -1])?.swap_axes(1, 2)?,
    })
}

/// `[B, H, L, D]` as `[B, L, H · D]`.
pub fn merge_heads(x: &Array) -> Result<Array> {
    let by_row = if x.dim(2) == 1 { x.clone() } else { x.swap_axes(1, 2)? };
    Ok(by_row.reshape(&[x.dim(0), x.dim(2), -1])?)
}

/// The numbers below `end`, as `u32`.
pub fn count_to(end: i32) -> Array {
    Array::from_iter(0..end as u32, &[end])
}

/// Token ids as `[1, L]`.
pub fn token_row(tokens: &[u32]) -> Array {
    Array::from_slice(tokens, &[1, tokens.len() as i32])
}

/// The indices of the `k` largest values along the last axis, in no order.
pub fn top_indices(x: &Array, k: i32) -> Result<Array> {
    bottom_indices(&x.negative()?, k)
}

/// The indices of the `k` smallest values along the last axis, in no order.
pub fn bottom_indices(x: &Array, k: i32) -> Result<Array> {
    narrow(&mlx_rs::ops::argpartition_axis(x, k - 1, -1)?, -1, 0..k)
}
