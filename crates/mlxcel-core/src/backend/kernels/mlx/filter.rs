//! Sampling's filters. Each row's settings are an entry in an array.

use mlx_rs::{Array, Dtype, ops};

use crate::Result;
use crate::backend::ops::{cast, narrow};
use crate::backend::{Filter, Kernels};

pub(super) fn mask(logits: &Array, allowed: &Array) -> Result<Array> {
    Ok(ops::select(allowed, cast(logits, Dtype::Float32)?, Array::from_f32(f32::NEG_INFINITY))?)
}

pub(super) fn temper(
    kernels: &dyn Kernels,
    logits: &Array,
    best: &Array,
    filters: &[Filter],
) -> Result<Array> {
    let column = |setting: fn(&Filter) -> f32| {
        Array::from_iter(filters.iter().map(setting), &[filters.len() as i32, 1])
    };
    // With the best at zero, no temperature is small enough to overflow.
    let shifted = cast(logits, Dtype::Float32)?.subtract(best)?;
    let mut kept = shifted.clone();
    if filters.iter().any(|filter| filter.top_p < 1.0 || filter.top_k > 0) {
        let logprobs = shifted.subtract(kernels.log_sum_exp(&shifted)?)?;
        kept = mask(&kept, &logprobs.ge(floor(&logprobs, filters)?)?)?;
    }
    if filters.iter().any(|filter| filter.min_p > 0.0) {
        kept = mask(&kept, &shifted.ge(column(|filter| filter.min_p.ln()))?)?;
    }
    Ok(kept.divide(column(|filter| filter.temperature))?)
}

/// For each row of `logprobs`, `[R, V]`, the lowest value that top-k and top-p keep: `[R, 1]`.
fn floor(logprobs: &Array, filters: &[Filter]) -> Result<Array> {
    let shape = [filters.len() as i32, 1];
    let size = logprobs.dim(1);
    let ascending = ops::sort_axis(logprobs, -1)?;
    let dropped_by_k = |filter: &Filter| match filter.top_k {
        0 => 0,
        top_k => size - top_k.min(size as usize) as i32,
    };
    let mut dropped = Array::from_iter(filters.iter().map(dropped_by_k), &shape);
    if filters.iter().any(|filter| filter.top_p < 1.0) {
        // Summed from the least likely up, small probabilities are not rounded away.
        let held = ascending.exp()?.cumsum(-1, false, true)?;
        let spare = |filter: &Filter| if filter.top_p < 1.0 { 1.0 - filter.top_p } else { -1.0 };
        let spare = Array::from_iter(filters.iter().map(spare), &shape);
        let dropped_by_p = narrow(&held, -1, 0..size - 1)?.le(spare)?.sum_axis(-1, true)?;
        dropped = ops::maximum(dropped, dropped_by_p)?;
    }
    Ok(ascending.take_along_axis(dropped, -1)?)
}
