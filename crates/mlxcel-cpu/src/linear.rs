//! Products with a weight matrix, or with the matrix that each row chooses from a stack.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use mlx_rs::{Array, Dtype};

use crate::buffer::Buffer;
use crate::matrix::{Arranged, Floats, MAX_READ, Packed};
use crate::pool::{self, SharedOutput};
use crate::primitive::{are_floats, require};
use crate::tile::{self, COLUMNS, Scratch, Strided};
use crate::{Cpu, Result};

/// Up to this many rows, reading the weights once a row beats packing them into panels.
const FEW_ROWS: usize = 3;
/// Outputs that one task computes.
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
}

impl Weight<'_> {
    fn takes(&self, inputs: i32) -> bool {
        let Some((&stored, leading)) = self.values.shape().split_last() else {
            return false;
        };
        let Some(Affine { scales, biases, bits, group }) = self.affine else {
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
    stacked: bool,
}

impl Cpu {
    /// `x · weightᵀ`. With `choices`, which has one index for each row of `x`, `weight` is a stack
    /// and each row is multiplied by the matrix it names.
    pub fn linear(self, x: &Array, weight: Weight, choices: Option<&Array>) -> Result<Array> {
        let mut inputs = vec![x, weight.values];
        inputs.extend(weight.affine.iter().flat_map(|affine| [affine.scales, affine.biases]));
        inputs.extend(choices);
        let fits = x.shape().last().is_some_and(|&width| {
            weight.takes(width)
                && weight.values.ndim() == 2 + usize::from(choices.is_some())
                && choices.is_none_or(|choices| {
                    choices.dtype() == Dtype::Uint32 && choices.size() * width as usize == x.size()
                })
        });
        require(c"Linear", fits && are_floats(&[x]), &inputs)?;
        let shape = [&x.shape()[..x.ndim() - 1], &[weight.values.dim(-2)]].concat();
        let packing = weight.affine.map(|affine| (affine.bits as usize, affine.group as usize));
        self.launch(
            c"Linear",
            kernel,
            Settings { packing, stacked: choices.is_some() },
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
    /// The rows, if they are few and the weights packed.
    arranged: Vec<Arranged>,
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(settings: &Settings, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (x, depth) = (inputs[0].dense_f32(), inputs[0].width());
    let stack = inputs[1].shape();
    let width = stack[stack.len() - 2];
    let matrix = match settings.packing {
        None => Matrix::Dense(Floats::new(&inputs[1])),
        Some((bits, group)) => Matrix::Packed(Packed {
            words: inputs[1].dense(),
            scales: Floats::new(&inputs[2]),
            biases: Floats::new(&inputs[3]),
            bits,
            group,
        }),
    };
    let run = |rows: Range<usize>, choice: usize| {
        let arranged = match &matrix {
            Matrix::Packed(packed) if rows.len() <= FEW_ROWS && packed.has_dot(depth) => {
                rows.clone().map(|row| Arranged::new(&x[row * depth..][..depth], packed)).collect()
            }
            _ => Vec::new(),
        };
        Run { rows, first_weight_row: choice * width, arranged }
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
    let (output, tasks_per_run) = (SharedOutput::new(outputs[0]), width.div_ceil(OUTPUTS_PER_TASK));
    pool::for_each(runs.len() * tasks_per_run, |task| {
        let (run, first) = (&runs[task / tasks_per_run], task % tasks_per_run * OUTPUTS_PER_TASK);
        let count = OUTPUTS_PER_TASK.min(width - first);
        let weight_rows = run.first_weight_row + first..run.first_weight_row + first + count;
        let x = &x[run.rows.start * depth..run.rows.end * depth];
        SCRATCH.with_borrow_mut(|[sums, working]| {
            let sums = sums.take(run.rows.len() * OUTPUTS_PER_TASK);
            match &matrix {
                Matrix::Dense(weights) if run.rows.len() <= FEW_ROWS => {
                    for (x, sums) in
                        x.chunks_exact(depth).zip(sums.chunks_exact_mut(OUTPUTS_PER_TASK))
                    {
                        weight_rows
                            .clone()
                            .zip(sums)
                            .for_each(|(row, sum)| *sum = weights.dot(row * depth, x));
                    }
                }
                Matrix::Packed(weights) if !run.arranged.is_empty() => {
                    let scales = working.take(depth / weights.group + 8);
                    for (x, sums) in
                        run.arranged.iter().zip(sums.chunks_exact_mut(OUTPUTS_PER_TASK))
                    {
                        weight_rows
                            .clone()
                            .zip(sums)
                            .for_each(|(row, sum)| *sum = weights.dot(row * depth, x, scales));
                    }
                }
                _ => multiply_by_panels(x, depth, &matrix, weight_rows, sums, working),
            }
            for (row, sums) in run.rows.clone().zip(sums.chunks_exact(OUTPUTS_PER_TASK)) {
                let start = row * width + first;
                // SAFETY: these rows and columns belong to this task alone.
                unsafe { output.part(start..start + count) }.copy_from_slice(&sums[..count]);
            }
        });
    });
}

/// Unpacks the weights one small panel at a time, so that no second copy of them exists.
#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_by_panels(
    x: &[f32],
    depth: usize,
    matrix: &Matrix,
    weight_rows: Range<usize>,
    sums: &mut [f32],
    working: &mut Scratch,
) {
    let (unpacked, panel) = working.take(2 * COLUMNS * MAX_READ).split_at_mut(COLUMNS * MAX_READ);
    sums.fill(0.0);
    for first in weight_rows.clone().step_by(COLUMNS) {
        let count = COLUMNS.min(weight_rows.end - first);
        for column in (0..depth).step_by(MAX_READ) {
            let length = MAX_READ.min(depth - column);
            for (row, out) in (first..first + count).zip(unpacked.chunks_exact_mut(MAX_READ)) {
                match matrix {
                    Matrix::Dense(weights) => {
                        weights.read(row * depth + column, &mut out[..length])
                    }
                    Matrix::Packed(weights) => {
                        weights.read(row * depth + column, &mut out[..length])
                    }
                }
            }
            tile::transpose_into(panel, Strided::new(unpacked, MAX_READ), count, length);
            let (a, b) = (Strided::new(&x[column..], depth), Strided::new(panel, COLUMNS));
            tile::accumulate(
                a,
                b,
                &mut sums[first - weight_rows.start..],
                OUTPUTS_PER_TASK,
                x.len() / depth,
                length,
            );
        }
    }
}
