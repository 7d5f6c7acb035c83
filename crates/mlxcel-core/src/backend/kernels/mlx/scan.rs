//! The selective scan in MLX's own operations, without a graph node for each token.

use mlx_rs::{Array, Dtype, ops};

use crate::Result;
use crate::backend::ops::{cast, count_to, every_other, join, narrow};
use crate::backend::{Kernels, Scan};

/// The number of tokens scanned at once. Temporary arrays grow with it, in Mamba-2 with its square.
const BLOCK: i32 = 256;

/// One block, with the heads split into `G` groups of `R`.
struct Block {
    /// `dt · a`: `[B, L, G, R, 1, N or 1]`.
    log_decay: Array,
    /// `dt · x`: `[B, L, G, R, P, 1]`.
    drive: Array,
    /// `[B, L, G, 1, 1, N]`.
    b: Array,
    c: Array,
}

pub(super) fn run(
    kernels: &(dyn Kernels + 'static),
    scan: &Scan,
    state: &Array,
) -> Result<[Array; 2]> {
    let (batch, length, width) = (scan.x.dim(0), scan.x.dim(1), scan.x.dim(3));
    let (groups, size, rates) = (scan.b.dim(2), scan.b.dim(3), scan.a.dim(1));
    let grouped =
        |x: &Array, last: [i32; 2]| x.reshape(&[batch, length, groups, -1, last[0], last[1]]);
    let x = grouped(&scan.x, [width, 1])?;
    let dt = cast(&grouped(&scan.dt, [1, 1])?, Dtype::Float32)?;
    let a = scan.a.reshape(&[groups, -1, 1, rates])?;
    let b = grouped(&scan.b, [1, size])?;
    let c = cast(&scan.c, Dtype::Float32)?;
    let mut carried = state.reshape(&[batch, 1, groups, -1, width, size])?;
    if length == 1 {
        let [next] = kernels.elementwise((), [&x, &dt, &a, &b, &carried], [], one_token)?;
        let by_group = next.reshape(&[batch, groups, -1, size])?;
        let y = by_group.matmul(c.reshape(&[batch, groups, size, 1])?)?;
        return Ok([y.reshape(scan.x.shape())?, next.reshape(state.shape())?]);
    }

    let (b, c) = (cast(&b, Dtype::Float32)?, grouped(&c, [1, size])?);
    let log_decay = dt.multiply(a)?;
    let drive = dt.multiply(x)?;
    let mut outputs = Vec::new();
    for start in (0..length).step_by(BLOCK as usize) {
        let part = |x: &Array| narrow(x, 1, start..length.min(start + BLOCK));
        let block = Block {
            log_decay: part(&log_decay)?,
            drive: part(&drive)?,
            b: part(&b)?,
            c: part(&c)?,
        };
        let y;
        [y, carried] =
            if rates == 1 { block.as_attention(&carried)? } else { block.by_pairs(&carried)? };
        outputs.push(y);
    }
    Ok([join(&outputs, 1)?.reshape(scan.x.shape())?, carried.reshape(state.shape())?])
}

/// The next state. `dt` is `f32`, and so promotes `x` and `b` within the launch.
fn one_token(
    (): (),
    [x, dt, a, b, state]: [&Array; 5],
    []: [Option<&Array>; 0],
) -> Result<[Array; 1]> {
    let kept = dt.multiply(a)?.exp()?.multiply(state)?;
    Ok([kept.add(dt.multiply(x)?.multiply(b)?)?])
}

impl Block {
    /// Computes every state, and the outputs from those states.
    fn by_pairs(&self, initial: &Array) -> Result<[Array; 2]> {
        let states =
            linear_recurrence(&self.log_decay.exp()?, &self.drive.multiply(&self.b)?, initial)?;
        let length = states.dim(1);
        // Gathered, not sliced: a view would keep the whole block's states alive in the cache.
        let last = states.take_axis(Array::from_slice(&[length - 1], &[1]), 1)?;
        Ok([states.multiply(&self.c)?.sum_axis(-1, false)?, last])
    }

    /// With a single decay rate for each head, the block is attention under a decaying mask, and
    /// only the last state is ever formed (Mamba-2's duality).
    fn as_attention(&self, initial: &Array) -> Result<[Array; 2]> {
        let length = self.drive.dim(1);
        // Each becomes [B, G, R or 1, L, width].
        let by_head = |x: &Array| x.flatten(-2, -1)?.move_axis(1, 3);
        let (drive, b, c) = (by_head(&self.drive)?, by_head(&self.b)?, by_head(&self.c)?);
        let elapsed = by_head(&self.log_decay)?.cumsum(3, false, true)?;
        let initial = initial.squeeze_axes(&[1])?;

        let positions = count_to(length);
        let causal = positions.expand_dims(1)?.ge(&positions)?;
        let between = elapsed.subtract(elapsed.swap_axes(-1, -2)?)?;
        let decay = ops::select(causal, between, Array::from_f32(f32::NEG_INFINITY))?.exp()?;
        let from_block = c.matmul(b.swap_axes(-1, -2)?)?.multiply(decay)?.matmul(&drive)?;
        let from_initial = c.matmul(initial.swap_axes(-1, -2)?)?.multiply(elapsed.exp()?)?;

        let whole = narrow(&elapsed, 3, length - 1..length)?;
        let surviving = drive.multiply(whole.subtract(&elapsed)?.exp()?)?;
        let last = initial.multiply(whole.exp()?)?.add(surviving.swap_axes(-1, -2)?.matmul(&b)?)?;
        Ok([from_block.add(from_initial)?.move_axis(3, 1)?, last.expand_dims(1)?])
    }
}

/// Every `h[t] = a[t] · h[t − 1] + b[t]` along axis 1, in logarithmic depth: two steps compose into
/// one, which gives the odd states, and each even state follows from the odd one before it.
fn linear_recurrence(a: &Array, b: &Array, initial: &Array) -> Result<Array> {
    let length = b.dim(1);
    if length == 1 {
        return Ok(a.multiply(initial)?.add(b)?);
    }
    let pairs = length / 2;
    let firsts = |x: &Array| every_other(x, 1, 0..2 * pairs);
    let seconds = |x: &Array| every_other(x, 1, 1..2 * pairs);
    let (a0, a1, b0, b1) = (firsts(a)?, seconds(a)?, firsts(b)?, seconds(b)?);
    let odd = linear_recurrence(&a1.multiply(&a0)?, &a1.multiply(&b0)?.add(b1)?, initial)?;
    let before = join(&[initial.clone(), odd.clone()], 1)?;
    let even = a0.multiply(narrow(&before, 1, 0..pairs)?)?.add(b0)?;
    let mut states = vec![ops::stack(&[even, odd], 2)?.flatten(1, 2)?];
    if length % 2 == 1 {
        let last = |x: &Array| narrow(x, 1, x.dim(1) - 1..x.dim(1));
        states.push(linear_recurrence(&last(a)?, &last(b)?, &last(&before)?)?);
    }
    join(&states, 1)
}
