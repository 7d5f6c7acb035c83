//! Choosing keys, and attending to just those, in MLX's own operations.

use mlx_rs::{Array, Dtype, ops};

use super::attention;
use crate::Result;
use crate::backend::ops::{cast, count_to, gather_entries, narrow, scalar};
use crate::backend::{Activation, AttentionOptions, Kernels, Matrix, Visible};

pub(super) fn top_keys(
    kernels: &(dyn Kernels + 'static),
    [queries, keys]: [&Array; 2],
    weights: Option<&Array>,
    counts: &[i32],
    budget: i32,
) -> Result<Array> {
    let (batch, heads, length, count) =
        (queries.dim(0), queries.dim(1), queries.dim(2), keys.dim(2));
    // In 16 bits, many scores would tie.
    let wide = |x: &Array| cast(x, Dtype::Float32);
    let rows = wide(&queries.swap_axes(1, 2)?)?.reshape(&[batch, 1, length * heads, -1])?;
    let scores =
        rows.matmul(wide(keys)?.swap_axes(2, 3)?)?.reshape(&[batch, length, heads, count])?;
    let scores = kernels.activate(Activation::Relu, &scores, None)?;
    let scores = match weights {
        Some(weights) => wide(weights)?.expand_dims(2)?.matmul(scores)?.flatten(2, 3)?,
        None => scores.sum_axis(2, false)?,
    };
    let counts = Array::from_iter(
        counts.iter().map(|&count| count as u32),
        &[counts.len() as i32 / length, length, 1],
    );
    let [costs] = kernels.elementwise(
        (),
        [&scores, &count_to(count), &counts],
        [],
        |(), [scores, keys, counts], []| {
            // Subtracting makes every zero a positive one, so that they tie.
            let costs = scalar(0.0, scores)?.subtract(scores)?;
            Ok([ops::select(keys.lt(counts)?, costs, scalar(f32::INFINITY, scores)?)?])
        },
    )?;
    cast(&narrow(&ops::argsort_axis(costs, -1)?, -1, 0..budget)?, Dtype::Int32)
}

/// Attention to the `chosen` keys. Returns `[B, H, L, Dv]`.
pub(super) fn attend(
    queries: &Array,
    kv: &[Matrix; 2],
    options: &AttentionOptions,
    chosen: &Array,
) -> Result<Array> {
    let (batch, length, each) = (chosen.dim(0), chosen.dim(1), chosen.dim(2));
    let key_count = kv[0].values.dim(2);
    if i64::from(length) * i64::from(each) >= key_count.into() {
        // Copying would read more than a mask does. Gaps all go to one more column, which is dropped.
        let columns = ops::maximum(chosen, Array::from_int(-1))?;
        let hidden = ops::broadcast_to(Array::from_bool(false), &[batch, length, key_count + 1])?;
        let mask =
            narrow(&hidden.put_along_axis(columns, Array::from_bool(true), -1)?, -1, 0..key_count)?;
        return attention::run(queries, kv, options, Visible::Mask(&mask.expand_dims(1)?, None));
    }
    // Each query becomes a sequence, with copies of its keys.
    let by_query = |x: &Array, rows: i32| -> Result<Array> {
        let apart = x.reshape(&[batch, x.dim(1), length, rows, x.dim(3)])?;
        Ok(apart.swap_axes(1, 2)?.flatten(0, 1)?)
    };
    let columns = ops::maximum(chosen, Array::from_int(0))?.flatten(1, 2)?;
    let copied = |all: &Matrix| all.map(|all| by_query(&gather_entries(all, &columns)?, each));
    let mask = chosen.ge(Array::from_int(0))?.reshape(&[-1, 1, 1, each])?;
    let kv = [copied(&kv[0])?, copied(&kv[1])?];
    let attended =
        attention::run(&by_query(queries, 1)?, &kv, options, Visible::Mask(&mask, None))?;
    Ok(attended.reshape(&[batch, length, queries.dim(1), -1])?.swap_axes(1, 2)?)
}
