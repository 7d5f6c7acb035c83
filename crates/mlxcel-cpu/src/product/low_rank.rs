//! Adds each row's own adapter to a product, in one node for any number of adapters.
//!
//! A row's operations and their order depend on no other row, so it has the same bits in any batch.

use std::ops::Range;
use std::sync::Arc;

use mlx_rs::Array;

use super::fusion::place;
use crate::buffer::Buffer;
use crate::pool::{self, SharedOutput};
use crate::primitive::{are_floats, require};
use crate::{Cpu, Result};

/// The rows of one adapter that share each fetch of its factors.
const ROWS: usize = 4;
/// The outputs of a task, which stay in the first cache.
const COLUMNS: usize = 1024;
/// Enough sums to keep the widest vectors busy.
const LANES: usize = 64;

/// Turns a row of a product into `gain · (row + x · downᵀ · up) + offset`.
pub struct LowRank<A> {
    /// `[rank, in]`.
    pub down: A,
    /// `[rank, out]`.
    pub up: A,
    /// The ranks and the outputs where `up` is not zero.
    pub blocks: Vec<[Range<usize>; 2]>,
    /// The gain and the offset, `[out]` each.
    pub affine: Option<[A; 2]>,
}

struct Settings {
    cpu: Cpu,
    /// Their arrays are named by their indices among the inputs.
    adapters: Vec<Option<LowRank<usize>>>,
    owners: Arc<[Option<usize>]>,
    first_output: usize,
}

impl Cpu {
    /// Adapts the `product` of `x`, whose outputs start at `first_output`. `owners` has the index of
    /// each row's adapter.
    pub fn add_low_rank(
        self,
        product: &Array,
        x: &Array,
        adapters: Vec<Option<LowRank<&Array>>>,
        owners: Arc<[Option<usize>]>,
        first_output: usize,
    ) -> Result<Array> {
        let width = |array: &Array| array.shape().last().map_or(0, |&width| width as usize);
        let mut inputs = vec![product, x];
        let mut fits = [product, x].iter().all(|own| own.size() == owners.len() * width(own))
            && owners.iter().flatten().all(|&owner| owner < adapters.len());
        let mut placed = Vec::new();
        for adapter in adapters {
            placed.push(adapter.map(|LowRank { down, up, blocks, affine }| {
                let rank = down.size() / width(down).max(1);
                fits &= width(down) == width(x)
                    && up.size() == rank * width(up)
                    && first_output + width(product) <= width(up)
                    && blocks.iter().all(|[ranks, _]| ranks.end <= rank)
                    && affine.iter().flatten().all(|vector| vector.size() == width(up));
                LowRank {
                    down: place(down, &mut inputs),
                    up: place(up, &mut inputs),
                    blocks,
                    affine: affine.map(|both| both.map(|vector| place(vector, &mut inputs))),
                }
            }));
        }
        require(c"LowRank", fits && are_floats(&inputs), &inputs)?;
        let settings = Settings { cpu: self, adapters: placed, owners, first_output };
        self.launch(c"LowRank", kernel, settings, &inputs, product.shape())
    }
}

impl Settings {
    /// The rows that have an adapter, a few of one adapter at a time.
    fn groups(&self) -> Vec<(&LowRank<usize>, Vec<usize>)> {
        let mut groups = Vec::new();
        for (index, adapter) in self.adapters.iter().enumerate() {
            let Some(adapter) = adapter else { continue };
            let rows = (0..self.owners.len()).filter(|&row| self.owners[row] == Some(index));
            groups.extend(Vec::from_iter(rows).chunks(ROWS).map(|rows| (adapter, rows.to_vec())));
        }
        groups
    }
}

fn kernel(settings: &Settings, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let Settings { cpu, first_output, .. } = *settings;
    let values = Vec::from_iter(inputs.iter().map(Buffer::dense_f32));
    let widths = Vec::from_iter(inputs.iter().map(Buffer::width));
    let row_of = |input: usize, row: usize| &values[input][row * widths[input]..][..widths[input]];
    let width = widths[0];
    outputs[0].copy_from_slice(&values[0]);
    let groups = settings.groups();
    let blocks = groups.iter().flat_map(|(adapter, _)| &adapter.blocks);
    let rank = blocks.map(|[ranks, _]| ranks.end).max().unwrap_or(0);

    // `[group, rank, row]`.
    let mut narrowed = vec![0.0; groups.len() * rank * ROWS];
    pool::for_each_costly_row(&mut narrowed, ROWS, widths[1], |index, out| {
        let ((adapter, rows), own) = (&groups[index / rank], index % rank);
        let is_read = |[ranks, outputs]: &[Range<usize>; 2]| {
            ranks.contains(&own)
                && !overlap(outputs, &(first_output..first_output + width)).is_empty()
        };
        if adapter.blocks.iter().any(is_read) {
            for (out, &row) in out.iter_mut().zip(rows) {
                *out = dot(cpu, row_of(1, row), row_of(adapter.down, own));
            }
        }
    });

    let output = SharedOutput::new(outputs[0]);
    let tasks_per_group = width.div_ceil(COLUMNS);
    pool::for_each(groups.len() * tasks_per_group, |task| {
        let (group, start) = (task / tasks_per_group, task % tasks_per_group * COLUMNS);
        let (adapter, rows) = &groups[group];
        let columns = first_output + start..first_output + width.min(start + COLUMNS);
        // SAFETY: a row is in one group, so these rows and columns belong to this task alone.
        let part = |row: &usize| unsafe {
            output.part(row * width + start..row * width + start + columns.len())
        };
        let mut outs = Vec::from_iter(rows.iter().map(part));
        for [ranks, outputs] in &adapter.blocks {
            let shared = overlap(outputs, &columns);
            for own in ranks.clone().filter(|_| !shared.is_empty()) {
                let up = &row_of(adapter.up, own)[shared.clone()];
                for (out, &factor) in outs.iter_mut().zip(&narrowed[(group * rank + own) * ROWS..])
                {
                    add_scaled(cpu, &mut out[shared.start - columns.start..], up, factor);
                }
            }
        }
        let Some([gains, offsets]) = adapter.affine else { return };
        let [gains, offsets] = [gains, offsets].map(|input| &values[input][columns.clone()]);
        for out in outs {
            for ((out, gain), offset) in out.iter_mut().zip(gains).zip(offsets) {
                *out = *out * gain + offset;
            }
        }
    });
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

fn dot(cpu: Cpu, a: &[f32], b: &[f32]) -> f32 {
    cpu.vectorised(
        #[inline(always)]
        || {
            let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
            let mut sums = [0.0_f32; LANES];
            for (a, b) in a.iter().zip(b) {
                for lane in 0..LANES {
                    sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
                }
            }
            let rest = a_rest.iter().zip(b_rest).fold(0.0, |sum, (a, b)| a.mul_add(*b, sum));
            rest + sums.iter().sum::<f32>()
        },
    )
}

fn add_scaled(cpu: Cpu, out: &mut [f32], values: &[f32], factor: f32) {
    cpu.vectorised(
        #[inline(always)]
        || out.iter_mut().zip(values).for_each(|(out, value)| *out = value.mul_add(factor, *out)),
    );
}
