//! Shares a product out among the threads.

use std::cell::RefCell;
use std::ops::Range;

use mlx_rs::{Array, Dtype};

use super::floats::{self, Floats};
use super::integers::{self, Rounded};
use super::tiled::{Tiled, View};
use crate::Result;
use crate::buffer::Buffer;
use crate::pool::{self, SharedOutput};
use crate::primitive::{are_floats, require};
use crate::tile::{self, COLUMNS, Scratch};

/// The least weights that are worth a task, where few rows meet them.
const BYTES_PER_TASK: usize = 32 << 10;
/// The tiles that share each fetch of many rows.
const TILES_PER_TASK: usize = 4;

struct Settings {
    view: View,
    is_biased: bool,
    rounds: bool,
}

impl Tiled {
    /// `x · weightᵀ + bias`. A stack needs `choices`, which names a matrix for each row of `x`.
    /// If it `may_round`, `x` is rounded to 8 bits for weights that are small integers.
    pub fn multiply(
        &self,
        x: &Array,
        bias: Option<&Array>,
        choices: Option<&Array>,
        may_round: bool,
    ) -> Result<Array> {
        let View { cpu, layout, stack, ref outputs, .. } = self.view;
        let mut inputs = vec![x, &self.array];
        inputs.extend(bias.into_iter().chain(choices));
        let outputs = outputs.len() as i32;
        let fits = x.shape().last() == Some(&(layout.inputs as i32))
            && are_floats(&[x])
            && stack.is_some() == choices.is_some()
            && bias.is_none_or(|bias| bias.shape() == [outputs] && are_floats(&[bias]))
            && choices.is_none_or(|choices| {
                choices.dtype() == Dtype::Uint32 && choices.size() * layout.inputs == x.size()
            });
        require(c"Linear", fits, &inputs)?;
        let shape = [&x.shape()[..x.ndim() - 1], &[outputs]].concat();
        let settings =
            Settings { view: self.view.clone(), is_biased: bias.is_some(), rounds: may_round };
        cpu.launch(c"Linear", kernel, settings, &inputs, &shape)
    }
}

/// Neighbouring rows of `x` that use one matrix.
struct Run<'a> {
    rows: Range<usize>,
    matrix: usize,
    x: &'a [f32],
    rounded: Option<Rounded>,
}

impl Run<'_> {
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
fn kernel(settings: &Settings, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    thread_local!(static SCRATCH: RefCell<[Scratch; 2]> = RefCell::default());
    let (view, x, bytes) = (&settings.view, inputs[0].dense_f32(), inputs[1].bytes());
    let bias = settings.is_biased.then(|| inputs[2].dense_f32());
    let runs = runs(settings, &x, &inputs[inputs.len() - 1]);
    let floats = Floats::new(view.cpu, &view.layout);

    let all = view.outputs.start / COLUMNS..view.outputs.end.div_ceil(COLUMNS);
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
                tile::copy(out, &sums[wanted.start - first..]);
                if let Some(bias) = &bias {
                    out.iter_mut().zip(&bias[column..]).for_each(|(out, bias)| *out += bias);
                }
            }
        };
        SCRATCH.with_borrow_mut(|[sums, working]| {
            let rows = run.rounded.as_ref().map_or(run.rows.len(), |x| x.padded_rows(&view.layout));
            let sums = sums.take(rows * stride);
            sums.fill(0.0);
            match &run.rounded {
                Some(x) => x.multiply(tiles, sums, working),
                None if rows <= floats::FEW_ROWS => floats.multiply_few(run.x, tiles, sums),
                None => return floats.multiply_many(run.x, tiles, sums, working, deliver),
            }
            deliver(0..run.rows.len(), sums);
        });
    });
}

/// `choices` is read only for a stack.
fn runs<'a>(settings: &Settings, x: &'a [f32], choices: &Buffer) -> Vec<Run<'a>> {
    let View { cpu, layout, stack, .. } = settings.view;
    let run = |rows: Range<usize>, matrix: usize| {
        let x = &x[rows.start * layout.inputs..rows.end * layout.inputs];
        let rounded = settings.rounds.then(|| Rounded::new(cpu, &layout, x)).flatten();
        Run { rows, matrix, x, rounded }
    };
    let Some(count) = stack else {
        return vec![run(0..x.len() / layout.inputs, 0)];
    };
    let mut runs: Vec<Run> = Vec::new();
    for same in choices.dense::<u32>().chunk_by(|a, b| a == b) {
        let start = runs.last().map_or(0, |run| run.rows.end);
        runs.push(run(start..start + same.len(), (same[0] as usize).min(count - 1)));
    }
    runs
}
