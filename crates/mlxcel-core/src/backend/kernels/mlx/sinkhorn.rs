//! Sinkhorn's rounds in MLX's own operations.

use mlx_rs::{Array, ops};

use crate::Result;
use crate::backend::Kernels;
use crate::backend::ops::split;

pub(super) fn run(
    kernels: &(dyn Kernels + 'static),
    logits: &Array,
    rounds: i32,
    epsilon: f32,
) -> Result<Array> {
    let mut matrix = ops::softmax_axis(logits, -1, true)?.add(Array::from_f32(epsilon))?;
    for axis in [-2, -1].into_iter().cycle().take(2 * rounds as usize - 1) {
        // The published models have four streams. Their sum fits into the launch that divides by it.
        let (first, others) = match matrix.dim(axis) {
            4 => {
                let [first, others @ ..] = split(&matrix, axis, [1; 4])?;
                (first, others.map(Some))
            }
            _ => (matrix.sum_axis(axis, true)?, [None, None, None]),
        };
        [matrix] = kernels.elementwise(
            epsilon,
            [&matrix, &first],
            others.each_ref().map(Option::as_ref),
            divide,
        )?;
    }
    Ok(matrix)
}

fn divide(
    epsilon: f32,
    [matrix, first]: [&Array; 2],
    others: [Option<&Array>; 3],
) -> Result<[Array; 1]> {
    let sum = match others {
        [Some(second), Some(third), Some(fourth)] => first.add(second)?.add(third.add(fourth)?)?,
        _ => first.clone(),
    };
    Ok([matrix.divide(sum.add(Array::from_f32(epsilon))?)?])
}
