//! Products with a weight matrix, or with the matrix that each row chooses from a stack.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use mlx_rs::{Array, Dtype};

use crate::buffer::Buffer;
use crate::integer::{Rounded, RoundedRow};
use crate::matrix::{Arranged, Floats, MAX_READ, Packed};
use crate::pool::{self, SharedOutput};
use crate::primitive::{are_floats, require};
use crate::tile::{self, COLUMNS, STRIDE, Scratch, Strided};
use crate::{Cpu, Result};

/// Up to this many rows, reading the weights once a row beats packing them into panels.
const FEW_ROWS: usize = 3;
/// The same for integer products, whose panels are cheaper to make.
const FEW_ROUNDED_ROWS: usize = 2;
/// The outputs that one task usually computes.
const OUTPUTS_PER_TASK: usize = 4 * COLUMNS;

/// A matrix `[outputs, inputs]`, or a stack of them.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    /// Floats, or packed codes.
    pub values: &'a Array,
    /// How to read packed codes.
    pub affine: Option<Affine<'a>>,
}

/// The parameters of MLX's affine quantisation.
#[derive(Clone, Copy)]
pub struct Affine<'a> {
    /// One for each group.
    pub scales: &'a Array,
    /// One for each group.
    pub biases: &'a Array,
    /// 2, 3, 4, 5, 6 or 8.
    pub bits: i32,
    /// 32, 64 or 128.
    pub group: i32,
    /// Whether activations may be rounded to 8 bits, which 4-bit weights then multiply as integers.
    pub may_round: bool,
}

impl Weight<'_> {
    pub(crate) fn takes(&self, inputs: i32) -> bool {
        let Some((&stored, leading)) = self.values.shape().split_last() else {
            return false;
        };
        let Some(Affine { scales, biases, bits, group, .. }) = self.affine else {
            return stored == inputs && are_floats(&[self.values]);
        };
        matches!((bits, group), (2..=6 | 8, 32 | 64 | 128))
            && inputs % group == 0
            && inputs / 32 * bits == stored
            && self.values.dtype() == Dtype::Uint32
            && are_floats(&[scales, biases])
            && scales.shape().split_last() == Some((&(inputs / group), leading))
            && biases.shape() == scales.shape()
    }
}

struct Settings {
    /// Bits and group size.
    packing: Option<(usize, usize)>,
    biased: bool,
    stacked: bool,
    rounds: bool,
    cpu: Cpu,
}

impl Cpu {
    /// `x · weightᵀ + bias`. With `choices`, which has one index for each row of `x`, `weight` is a stack
    /// and each row is multiplied by the matrix it names.
    pub fn linear(
        self,
        x: &Array,
        weight: Weight,
        bias: Option<&Array>,
        choices: Option<&Array>,
    ) -> Result<Array> {
        let mut inputs = vec![x, weight.values];
        inputs.extend(weight.affine.iter().flat_map(|affine| [affine.scales, affine.biases]));
        inputs.extend(bias.into_iter().chain(choices));
        let fits = x.shape().last().is_some_and(|&width| {
            weight.takes(width)
                && weight.values.ndim() == 2 + usize::from(choices.is_some())
                && bias.is_none_or(|bias| {
                    bias.shape() == [weight.values.dim(-2)] && are_floats(&[bias])
                })
                && choices.is_none_or(|choices| {
                    choices.dtype() == Dtype::Uint32 && choices.size() * width as usize == x.size()
                })
        });
        require(c"Linear", fits && are_floats(&[x]), &inputs)?;
        let shape = [&x.shape()[..x.ndim() - 1], &[weight.values.dim(-2)]].concat();
        let packing = weight.affine.map(|affine| (affine.bits as usize, affine.group as usize));
        let rounds = weight.affine.is_some_and(|affine| affine.may_round && affine.bits == 4);
        self.launch(
            c"Linear",
            kernel,
            Settings {
                packing,
                biased: bias.is_some(),
                stacked: choices.is_some(),
                rounds,
                cpu: self,
            },
            &inputs,
            &shape,
        )
    }
}

enum Matrix<'a> {
    Dense(Floats<'a>),
    Packed(Packed<'a>),
}

/// Neighbouring rows of `x` that use one matrix.
struct Run {
    rows: Range<usize>,
    /// Where the matrix starts, in rows of the whole stack.
    first_weight_row: usize,
    method: Method,
}

/// How a run is multiplied, with its rows in the form that this needs.
enum Method {
    Dots,
    PackedDots(Vec<Arranged>),
    Panels,
    IntegerDots(Vec<RoundedRow>),
    IntegerPanels(Rounded),
}

impl Method {
    #[target_feature(enable = "avx2,fma,f16c")]
    fn new(settings: &Settings, matrix: &Matrix, x: &[f32], depth: usize) -> Self {
        let rows = x.chunks_exact(depth);
        match matrix {
            Matrix::Packed(packed) if settings.rounds => {
                if rows.len() <= FEW_ROUNDED_ROWS && RoundedRow::serves(depth) {
                    Self::IntegerDots(rows.map(|x| RoundedRow::new(x, packed.group)).collect())
                } else {
                    Self::IntegerPanels(Rounded::new(settings.cpu, x, depth, packed.group))
                }
            }
            Matrix::Packed(packed) if rows.len() <= FEW_ROWS && packed.has_dot(depth) => {
                Self::PackedDots(rows.map(|x| Arranged::new(x, packed)).collect())
            }
            Matrix::Dense(_) if rows.len() <= FEW_ROWS => Self::Dots,
            _ => Self::Panels,
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(settings: &Settings, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, depth) = (inputs[0].dense_f32(), inputs[0].width());
    let stack = inputs[1].shape();
    let width = stack[stack.len() - 2];
    let matrix = match settings.packing {
        None => Matrix::Dense(Floats::new(&inputs[1])),
        Some((bits, group)) => Matrix::Packed(Packed::new(&inputs[1..4], bits, group)),
    };
    let run = |rows: Range<usize>, choice: usize| {
        let method =
            Method::new(settings, &matrix, &x[rows.start * depth..rows.end * depth], depth);
        Run { rows, first_weight_row: choice * width, method }
    };
    let mut runs: Vec<Run> = Vec::new();
    if settings.stacked {
        for same in inputs[inputs.len() - 1].dense::<u32>().chunk_by(|a, b| a == b) {
            let start = runs.last().map_or(0, |run| run.rows.end);
            runs.push(run(start..start + same.len(), (same[0] as usize).min(stack[0] - 1)));
        }
    } else {
        runs.push(run(0..x.len() / depth, 0));
    }

    thread_local!(static SCRATCH: RefCell<[Scratch; 2]> = RefCell::default());
    let bias = settings
        .biased
        .then(|| inputs[inputs.len() - 1 - usize::from(settings.stacked)].dense_f32());
    // Floats are costlier to fetch than rounded rows, so more outputs share each fetch.
    let has_many_floats =
        runs.iter().any(|run| matches!(run.method, Method::Panels) && run.rows.len() > 64);
    let tasks = width
        .div_ceil(OUTPUTS_PER_TASK << usize::from(has_many_floats))
        .next_multiple_of(pool::threads());
    // Equal tasks, as many for each thread.
    let stride = width.div_ceil(tasks).next_multiple_of(COLUMNS);
    let (output, tasks_per_run) = (SharedOutput::new(outputs[0]), width.div_ceil(stride));
    pool::for_each(runs.len() * tasks_per_run, |task| {
        let (run, first) = (&runs[task / tasks_per_run], task % tasks_per_run * stride);
        let count = stride.min(width - first);
        let weight_rows = run.first_weight_row + first..run.first_weight_row + first + count;
        let x = &x[run.rows.start * depth..run.rows.end * depth];
        SCRATCH.with_borrow_mut(|[sums, working]| {
            let sums = sums.take(run.rows.len().next_multiple_of(2) * stride);
            sums.fill(0.0);
            let deliver = |rows: Range<usize>, sums: &[f32]| {
                for (row, sums) in rows.zip(sums.chunks_exact(stride)) {
                    let start = (run.rows.start + row) * width + first;
                    // SAFETY: these rows and columns belong to this task alone.
                    let out = unsafe { output.part(start..start + count) };
                    match &bias {
                        Some(bias) => (out.iter_mut().zip(sums).zip(&bias[first..]))
                            .for_each(|((out, sum), bias)| *out = sum + bias),
                        None => copy(out, sums),
                    }
                }
            };
            let by_row = sums.chunks_exact_mut(stride);
            match (&run.method, &matrix) {
                (Method::Dots, Matrix::Dense(weights)) => {
                    for (x, sums) in x.chunks_exact(depth).zip(by_row) {
                        weight_rows
                            .clone()
                            .zip(sums)
                            .for_each(|(row, sum)| *sum = weights.dot(row * depth, x));
                    }
                }
                (Method::PackedDots(x), Matrix::Packed(weights)) => {
                    let scales = working.take(depth / weights.group + 8);
                    for (x, sums) in x.iter().zip(by_row) {
                        weight_rows
                            .clone()
                            .zip(sums)
                            .for_each(|(row, sum)| *sum = weights.dot(row * depth, x, scales));
                    }
                }
                (Method::IntegerDots(x), Matrix::Packed(weights)) => {
                    for (x, sums) in x.iter().zip(by_row) {
                        x.multiply(weights, weight_rows.clone(), sums, working);
                    }
                }
                (Method::IntegerPanels(x), Matrix::Packed(weights)) => {
                    x.multiply(settings.cpu, weights, weight_rows, sums, stride)
                }
                _ => {
                    return multiply_by_panels(
                        settings.cpu,
                        Strided::new(x, depth),
                        &matrix,
                        weight_rows,
                        (sums, stride),
                        working,
                        deliver,
                    );
                }
            }
            deliver(0..run.rows.len(), sums);
        });
    });
}

/// Unpacks the weights a few small panels at a time, so that no second copy of them exists. Rows go
/// to `deliver` as they are finished, while they are still near.
#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_by_panels(
    cpu: Cpu,
    x: Strided,
    matrix: &Matrix,
    weight_rows: Range<usize>,
    (sums, stride): (&mut [f32], usize),
    working: &mut Scratch,
    deliver: impl Fn(Range<usize>, &[f32]),
) {
    const PANEL: usize = COLUMNS * MAX_READ;
    let (rows, depth) = (x.values.len() / x.stride, x.stride);
    let (block, working) = working
        .take(tile::ROWS * STRIDE + (1 + weight_rows.len().div_ceil(COLUMNS)) * PANEL)
        .split_at_mut(tile::ROWS * STRIDE);
    let (unpacked, panels) = working.split_at_mut(PANEL);
    for column in (0..depth).step_by(MAX_READ) {
        let length = MAX_READ.min(depth - column);
        for (first, panel) in
            weight_rows.clone().step_by(COLUMNS).zip(panels.chunks_exact_mut(PANEL))
        {
            let count = COLUMNS.min(weight_rows.end - first);
            for (row, out) in (first..first + count).zip(unpacked.chunks_exact_mut(MAX_READ)) {
                match matrix {
                    Matrix::Dense(weights) => {
                        weights.prefetch((row + 8) * depth + column, length);
                        weights.read(row * depth + column, &mut out[..length]);
                    }
                    Matrix::Packed(weights) => {
                        weights.read(row * depth + column, &mut out[..length])
                    }
                }
            }
            tile::transpose_into(panel, Strided::new(unpacked, MAX_READ), count, length);
        }
        // A tile's rows of `x` stay in the nearest cache while every panel passes.
        for first in (0..rows).step_by(tile::ROWS) {
            let count = tile::ROWS.min(rows - first);
            for (row, out) in (first..first + count).zip(block.chunks_exact_mut(STRIDE)) {
                copy(&mut out[..length], x.from(row, column).values);
            }
            for (index, panel) in panels.chunks_exact(PANEL).enumerate() {
                let sums = &mut sums[first * stride + index * COLUMNS..];
                let next = first + tile::ROWS + index * tile::ROWS_AHEAD;
                let ahead = (next < rows).then(|| x.from(next, column));
                tile::accumulate(
                    cpu,
                    block,
                    Strided::new(panel, COLUMNS),
                    (sums, stride),
                    [count, length],
                    ahead,
                );
            }
            if column + length == depth {
                deliver(first..first + count, &sums[first * stride..]);
            }
        }
    }
}

/// Adding zero keeps this from becoming the library's copy, which waits for its stores to finish.
#[inline(always)]
fn copy(out: &mut [f32], from: &[f32]) {
    out.iter_mut().zip(from).for_each(|(out, from)| *out = from + 0.0);
}
