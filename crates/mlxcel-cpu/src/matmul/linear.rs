//! Divides a matmul among the threads.

use std::cell::RefCell;
use std::ops::Range;

use mlx_rs::{Array, Dtype};

use super::floats::{self, Floats};
use super::fusion::{Before, Inputs, Operands};
use super::integers::{self, Rounded};
use super::tiled::{Tiled, View};
use crate::Result;
use crate::buffer::Buffer;
use crate::graph::{are_floats, place, require};
use crate::lanes::Scalar;
use crate::panel::{self, COLUMNS, Scratch};
use crate::pool::{self, SharedOutput};
use crate::tile::Products;

/// The fewest bytes of weights that are worth a task, when there are few rows.
const BYTES_PER_TASK: usize = 32 << 10;
/// With many rows, the tiles of one task, which share each fetch of those rows.
const TILES_PER_TASK: usize = 4;

/// Operands are named by their indices among the inputs.
struct LinearParams {
    view: View,
    before: Before<usize>,
    bias: Option<usize>,
    residual: Option<usize>,
    choices: Option<usize>,
    rounds: bool,
    products: Products,
}

impl Tiled {
    /// `before(x) · weightᵀ + bias + residual`.
    pub fn multiply(&self, x: &Array, operands: Operands) -> Result<Array> {
        let View { cpu, layout, stack, ref outputs, .. } = self.view;
        let Operands { before, bias, residual, choices, may_round, may_use_bf16 } = operands;
        let (&width, leading) = x.shape().split_last().unwrap_or((&0, &[]));
        let outputs = outputs.len() as i32;
        let shape = [leading, &[outputs]].concat();

        let mut inputs = vec![x, &self.array];
        let placed = before.placed(&mut inputs);
        let [bias_at, residual_at] = [bias, residual].map(|array| Some(place(array?, &mut inputs)));
        let fits = before.fits(width, layout.inputs as i32)
            && are_floats(&inputs)
            && stack.is_some() == choices.is_some()
            && bias.is_none_or(|bias| bias.shape() == [outputs])
            && residual.is_none_or(|residual| residual.shape() == shape)
            && choices.is_none_or(|choices| {
                choices.dtype() == Dtype::Uint32 && choices.size() * width as usize == x.size()
            });
        let is_bf16 = layout.mode.is_none() && layout.scalar == Scalar::Bf16;
        let params = LinearParams {
            view: self.view.clone(),
            before: placed,
            bias: bias_at,
            residual: residual_at,
            choices: choices.map(|choices| place(choices, &mut inputs)),
            rounds: may_round,
            products: if may_use_bf16 && is_bf16 && cpu.has_bf16() {
                Products::Pairs
            } else {
                Products::Single
            },
        };
        require(c"Linear", fits, &inputs)?;
        cpu.launch(c"Linear", kernel, params, &inputs, &shape)
    }
}

/// Neighbouring rows of `x` that use one matrix.
struct Run {
    rows: Range<usize>,
    matrix: usize,
    rounded: Option<Rounded>,
}

impl Run {
    fn tiles_per_task(&self, view: &View) -> usize {
        match (self.rows.len(), &self.rounded) {
            (..=integers::FEW_ROWS, Some(_)) | (..=floats::FEW_ROWS, None) => {
                BYTES_PER_TASK.div_ceil(view.layout.tile_bytes())
            }
            // Floats are costlier to fetch than rounded rows.
            (65.., None) => 2 * TILES_PER_TASK,
            _ => TILES_PER_TASK,
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(params: &LinearParams, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    thread_local!(static SCRATCH: RefCell<[Scratch; 2]> = RefCell::default());
    let (view, bytes) = (&params.view, inputs[1].bytes());
    let x = Inputs::new(view.cpu, params.before, inputs);
    let [bias, residual] = [params.bias, params.residual].map(|at| Some(inputs[at?].dense_f32()));
    let runs = runs(params, &x, inputs);
    let unrounded = if runs[0].rounded.is_none() { x.all() } else { Default::default() };
    let floats = Floats::new(view.cpu, &view.layout);

    let all = view.outputs.start / COLUMNS..view.outputs.end.div_ceil(COLUMNS);
    // A stack is not prefetched, since the experts of the next step are not known.
    let foreseeable = if view.stack.is_none() { all.len() * view.layout.tile_bytes() } else { 0 };
    view.successor.announce(&view.tiles(&bytes, 0, all.clone()).bytes[..foreseeable]);
    let most = runs.iter().map(|run| run.tiles_per_task(view)).max().unwrap_or(1);
    // Equal tasks, as many for each thread.
    let tiles_per_task =
        all.len().div_ceil(all.len().div_ceil(most).next_multiple_of(pool::threads()));
    let tasks_per_run = all.len().div_ceil(tiles_per_task);
    let output = SharedOutput::new(outputs[0]);
    pool::for_each(runs.len() * tasks_per_run, |task| {
        let run = &runs[task / tasks_per_run];
        let first = all.start + task % tasks_per_run * tiles_per_task;
        let tiles = view.tiles(&bytes, run.matrix, first..all.end.min(first + tiles_per_task));
        let (first, stride) = (first * COLUMNS, tiles.count * COLUMNS);
        let wanted = view.outputs.start.max(first)..view.outputs.end.min(first + stride);
        let deliver = |rows: Range<usize>, sums: &[f32]| {
            let column = wanted.start - view.outputs.start;
            for (row, sums) in rows.zip(sums.chunks_exact(stride)) {
                let start = (run.rows.start + row) * view.outputs.len() + column;
                // SAFETY: these rows and columns belong to this task alone.
                let out = unsafe { output.part(start..start + wanted.len()) };
                panel::copy(out, &sums[wanted.start - first..]);
                for (terms, first) in [(&bias, column), (&residual, start)] {
                    let Some(terms) = terms else { continue };
                    out.iter_mut().zip(&terms[first..]).for_each(|(out, term)| *out += term);
                }
            }
        };
        SCRATCH.with_borrow_mut(|[sums, working]| {
            let rows = run.rounded.as_ref().map_or(run.rows.len(), |x| x.padded_rows(&view.layout));
            let sums = sums.take(rows * stride);
            sums.fill(0.0);
            let width = view.layout.inputs;
            let x = || &unrounded[run.rows.start * width..run.rows.end * width];
            match &run.rounded {
                Some(x) => x.multiply(tiles, sums, working),
                None if rows <= floats::FEW_ROWS && params.products == Products::Single => {
                    floats.multiply_few(x(), tiles, sums)
                }
                None => {
                    return floats.multiply_many(
                        params.products,
                        x(),
                        tiles,
                        sums,
                        working,
                        deliver,
                    );
                }
            }
            deliver(0..run.rows.len(), sums);
        });
    });
}

#[target_feature(enable = "avx2,fma,f16c")]
fn runs(params: &LinearParams, x: &Inputs, inputs: &[Buffer]) -> Vec<Run> {
    let View { cpu, layout, stack, .. } = params.view;
    let run = |rows: Range<usize>, matrix: usize| {
        let rounded = params.rounds.then(|| Rounded::new(cpu, &layout, x, rows.clone())).flatten();
        Run { rows, matrix, rounded }
    };
    let Some((count, choices)) = stack.zip(params.choices) else {
        return vec![run(0..x.count, 0)];
    };
    let mut runs: Vec<Run> = Vec::new();
    for same in inputs[choices].dense::<u32>().chunk_by(|a, b| a == b) {
        let start = runs.last().map_or(0, |run| run.rows.end);
        runs.push(run(start..start + same.len(), (same[0] as usize).min(count - 1)));
    }
    runs
}
