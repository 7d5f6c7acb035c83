//! The gated delta rule in MLX's own operations, without a graph node for each token.

use std::cell::RefCell;
use std::collections::HashMap;

use mlx_rs::{Array, Dtype, ops};

use crate::Result;
use crate::backend::ops::{cast, join, narrow};
use crate::backend::{Delta, ffi};

/// The number of tokens whose updates are solved for at once. A power of two.
const CHUNK: i32 = 64;

/// Runs `state = decay · state`, `state += beta · (value − state · key) · keyᵀ` and
/// `y = state · query` along `L`, from a state `[B, H, P, N]`. Returns `y`, `[B, L, H, P]`, and
/// the last state in `f32`.
pub(crate) fn gated_delta(delta: &Delta, state: &Array) -> Result<[Array; 2]> {
    // MLX picks its kernel without a look at the decay, and nothing shows that it takes one for each feature.
    if delta.decay.ndim() == 3 && has_fused_kernel(delta, state) {
        return fused(delta, state);
    }
    let [y, next] = match delta.values.dim(1) {
        1 => one_token(delta, state)?,
        _ => in_chunks(delta, state)?,
    };
    let y = cast(&y, delta.values.dtype())?.reshape(delta.values.shape())?;
    Ok([y, next.reshape(state.shape())?])
}

pub(in crate::backend::kernels) fn fused(delta: &Delta, state: &Array) -> Result<[Array; 2]> {
    let Delta { queries, keys, values, decay, beta, .. } = delta;
    ffi::gated_delta_update([queries, keys, values, decay, beta, state])
}

/// Whether MLX has a fused kernel for these head shapes. MLX does not say, so this builds the graph
/// of one token and looks for the kernel in it.
fn has_fused_kernel(delta: &Delta, state: &Array) -> bool {
    thread_local! {
        static KNOWN: RefCell<HashMap<[i32; 4], bool>> = RefCell::default();
    }
    let shape @ [groups, heads, width, size] =
        [delta.keys.dim(2), state.dim(1), state.dim(2), state.dim(3)];
    let probe = || -> Result<bool> {
        let zeros = ops::zeros::<f32>;
        let keys = zeros(&[1, 1, groups, size])?;
        let values = zeros(&[1, 1, heads, width])?;
        let rates = zeros(&[1, 1, heads])?;
        let state = zeros(&[1, heads, width, size])?;
        let [y, _] = ffi::gated_delta_update([&keys, &keys, &values, &rates, &rates, &state])?;
        Ok(ffi::pending_operations(&[&y]).iter().any(|name| name == "GatedDeltaUpdate"))
    };
    KNOWN.with_borrow_mut(|known| *known.entry(shape).or_insert_with(|| probe().unwrap_or(false)))
}

/// A decode step. The value heads that share a key head become rows of one matmul.
fn one_token(delta: &Delta, state: &Array) -> Result<[Array; 2]> {
    let (batch, groups, size) = (state.dim(0), delta.keys.dim(2), state.dim(3));
    let by_group = |x: &Array, width: i32| x.reshape(&[batch, groups, -1, width]);
    let column = |x: &Array| by_group(&cast(x, Dtype::Float32)?, 1).map_err(crate::Error::from);
    let decay = delta.decay.reshape(&[batch, state.dim(1), 1, -1])?;
    let kept = by_group(&state.multiply(decay)?, size)?;
    let key = column(&delta.keys)?;
    let recalled = kept.matmul(&key)?.reshape(delta.values.shape())?;
    let update = delta.values.subtract(recalled)?.multiply(delta.beta.expand_dims(3)?)?;
    let next = ops::addmm(kept, by_group(&update, 1)?, key.swap_axes(2, 3)?, None, None)?;
    Ok([next.matmul(column(&delta.queries)?)?, next])
}

/// Within a chunk, each token's update depends on the earlier ones through a triangular system,
/// which is solved for all chunks together. Only the state goes from chunk to chunk.
fn in_chunks(delta: &Delta, state: &Array) -> Result<[Array; 2]> {
    let (batch, length, groups) = (delta.keys.dim(0), delta.keys.dim(1), delta.keys.dim(2));
    let chunk = CHUNK.min((length as u32).next_power_of_two() as i32);
    let chunks = (length + chunk - 1) / chunk;
    // To `[chunks, B, G, heads of a group, chunk, width]`. A token of zeros changes nothing.
    let arrange = |x: &Array, width: i32| -> Result<Array> {
        let rows = cast(x, Dtype::Float32)?.reshape(&[batch, length, -1])?;
        let padded = ops::pad(&rows, &[(0, 0), (0, chunks * chunk - length), (0, 0)], None, None)?;
        let split = padded.reshape(&[batch, chunks, chunk, groups, -1, width])?;
        Ok(split.transpose_axes(&[1, 0, 3, 4, 2, 5])?)
    };
    let (width, size) = (state.dim(2), state.dim(3));
    let queries = arrange(&delta.queries, size)?;
    let keys = arrange(&delta.keys, size)?;
    let beta = arrange(&delta.beta, 1)?;
    let decays = delta.log_decay.shape().get(3).copied().unwrap_or(1);
    let elapsed = arrange(&delta.log_decay, decays)?.cumsum(4, false, true)?;
    let whole = narrow(&elapsed, 4, chunk - 1..chunk)?;

    let [among_keys, attention] = match decays {
        1 => overlaps([&keys, &queries], &keys, &elapsed)?,
        _ => overlaps_by_feature([&keys, &queries], &keys, &elapsed)?,
    };
    let solution =
        invert_unit_triangle(&among_keys.multiply(&beta)?)?.multiply(transposed(&beta)?)?;
    let since_start = elapsed.exp()?;
    let from_values = solution.matmul(arrange(&delta.values, width)?)?;
    let recalling = solution.matmul(keys.multiply(&since_start)?)?;
    let asking = queries.multiply(&since_start)?;
    let surviving = keys.multiply(whole.subtract(&elapsed)?.exp()?)?;
    let kept = whole.exp()?;

    let mut state = state.reshape(&[1, batch, groups, -1, width, size])?;
    let mut outputs = Vec::new();
    for index in 0..chunks {
        let of_chunk = |x: &Array| narrow(x, 0, index..index + 1);
        let memory = transposed(&state)?;
        let updates = of_chunk(&from_values)?.subtract(of_chunk(&recalling)?.matmul(&memory)?)?;
        outputs.push(
            of_chunk(&asking)?.matmul(&memory)?.add(of_chunk(&attention)?.matmul(&updates)?)?,
        );
        state = state
            .multiply(of_chunk(&kept)?)?
            .add(transposed(&updates)?.matmul(of_chunk(&surviving)?)?)?;
    }
    let by_token = join(&outputs, 0)?.transpose_axes(&[1, 0, 4, 2, 3, 5])?.flatten(1, 2)?;
    Ok([narrow(&by_token, 1, 0..length)?, state])
}

/// For each of `vectors`, its product with each of the `keys` up to its own token, decayed over the tokens
/// between. `elapsed` is the log of the decay since the chunk's start.
fn overlaps(vectors: [&Array; 2], keys: &Array, elapsed: &Array) -> Result<[Array; 2]> {
    let between = elapsed.subtract(transposed(elapsed)?)?;
    let causal = cells(keys.dim(-2), |row, column| column <= row);
    let decay = ops::select(causal, between, Array::from_f32(f32::NEG_INFINITY))?.exp()?;
    let [first, second] = vectors.map(|x| x.matmul(keys.swap_axes(-1, -2)?)?.multiply(&decay));
    Ok([first?, second?])
}

/// [`overlaps`] with a decay for each feature, which must be applied before the product. Dividing keys by
/// their decay would overflow. So each corner of the triangle decays its keys up to the token where its
/// columns end, and its rows from there on.
fn overlaps_by_feature(vectors: [&Array; 2], keys: &Array, elapsed: &Array) -> Result<[Array; 2]> {
    let side = keys.dim(-2);
    let diagonal = cells(side, |row, column| column == row);
    let [first, second] =
        vectors.map(|x| x.multiply(keys)?.sum_axis(-1, true)?.multiply(&diagonal));
    let mut sums = [first?, second?];
    for block in (0..side.ilog2()).map(|level| 1 << level) {
        let middles =
            Array::from_iter((0..side).map(|token| ((token / block) | 1) * block - 1), &[side]);
        let decay = elapsed.subtract(elapsed.take_axis(middles, -2)?)?.abs()?.negative()?.exp()?;
        let decayed_keys = transposed(&keys.multiply(&decay)?)?;
        for (sum, x) in sums.iter_mut().zip(vectors) {
            *sum = ops::select(
                corners(side, block),
                x.multiply(&decay)?.matmul(&decayed_keys)?,
                &*sum,
            )?;
        }
    }
    Ok(sums)
}

/// The inverse of `I + L`, where `L` is `matrix` below its diagonal. It doubles the size of the
/// inverted diagonal blocks at each step.
/// A power series is shorter, but overflows where keys repeat.
fn invert_unit_triangle(matrix: &Array) -> Result<Array> {
    let side = matrix.dim(-1);
    let mut inverse = ops::eye::<f32>(side, None, None)?;
    for block in (0..side.ilog2()).map(|level| 1 << level) {
        let corners = matrix.multiply(corners(side, block))?;
        inverse = inverse.subtract(inverse.matmul(corners)?.matmul(&inverse)?)?;
    }
    Ok(inverse)
}

/// The lower left quarter of each square on the diagonal that is two `block`s wide.
fn corners(side: i32, block: i32) -> Array {
    cells(side, |row, column| row / block % 2 == 1 && column / block == row / block - 1)
}

/// A square boolean matrix, true where `is_set(row, column)`.
fn cells(side: i32, is_set: impl Fn(i32, i32) -> bool) -> Array {
    Array::from_iter((0..side * side).map(|cell| is_set(cell / side, cell % side)), &[side, side])
}

fn transposed(x: &Array) -> Result<Array> {
    Ok(x.swap_axes(-1, -2)?)
}
