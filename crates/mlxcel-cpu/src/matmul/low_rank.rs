//! Adds each row's LoRA update to a linear layer's output, in one node for any number of adapters.
//!
//! A row's operations and their order depend on no other row, so it has the same bits in any batch.

use std::array::from_fn;
use std::ops::Range;
use std::sync::Arc;

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::graph::{are_floats, place, require};
use crate::lanes::{Avx2, Avx512, Lanes};
use crate::pool::{self, SharedOutput};
use crate::{Cpu, Result};

/// The rows of one adapter that share each fetch of its factors.
const ROWS: usize = 4;
/// The outputs of a task, which stay in the L1 cache.
const COLUMNS: usize = 1024;
/// The ranks that are read side by side. Memory serves several streams twice as fast as one.
const RANKS: usize = 8;
/// The values of the widest vector.
const LANES: usize = 16;

/// Turns a row of a linear layer's output into `gain · (row + x · downᵀ · up) + offset`.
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

struct LowRankParams {
    cpu: Cpu,
    /// The adapters' arrays are named by their indices among the inputs.
    adapters: Vec<Option<LowRank<usize>>>,
    row_adapters: Arc<[Option<usize>]>,
    first_output: usize,
}

impl Cpu {
    /// Adds the adapters' updates to `base`, a linear layer's output for `x` from `first_output` on.
    /// `row_adapters` has the index of each row's adapter.
    pub fn add_low_rank(
        self,
        base: &Array,
        x: &Array,
        adapters: Vec<Option<LowRank<&Array>>>,
        row_adapters: Arc<[Option<usize>]>,
        first_output: usize,
    ) -> Result<Array> {
        let width = |array: &Array| array.shape().last().map_or(0, |&width| width as usize);
        let mut inputs = vec![base, x];
        let mut fits =
            [base, x].iter().all(|array| array.size() == row_adapters.len() * width(array))
                && row_adapters.iter().flatten().all(|&owner| owner < adapters.len());
        let mut placed = Vec::new();
        for adapter in adapters {
            placed.push(adapter.map(|LowRank { down, up, blocks, affine }| {
                let rank = down.size() / width(down).max(1);
                fits &= width(down) == width(x)
                    && up.size() == rank * width(up)
                    && first_output + width(base) <= width(up)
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
        let params = LowRankParams { cpu: self, adapters: placed, row_adapters, first_output };
        self.launch(c"LowRank", kernel, params, &inputs, base.shape())
    }
}

impl LowRankParams {
    /// The rows that have an adapter, in groups of up to [`ROWS`] with the same one.
    fn groups(&self) -> Vec<(&LowRank<usize>, Vec<usize>)> {
        let mut groups = Vec::new();
        for (index, adapter) in self.adapters.iter().enumerate() {
            let Some(adapter) = adapter else { continue };
            let rows =
                (0..self.row_adapters.len()).filter(|&row| self.row_adapters[row] == Some(index));
            groups.extend(Vec::from_iter(rows).chunks(ROWS).map(|rows| (adapter, rows.to_vec())));
        }
        groups
    }
}

fn kernel(params: &LowRankParams, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let LowRankParams { cpu, first_output, .. } = *params;
    let values = Vec::from_iter(inputs.iter().map(Buffer::dense_f32));
    let widths = Vec::from_iter(inputs.iter().map(Buffer::width));
    let row_of = |input: usize, row: usize| &values[input][row * widths[input]..][..widths[input]];
    let width = widths[0];
    outputs[0].copy_from_slice(&values[0]);
    let groups = params.groups();
    let blocks = groups.iter().flat_map(|(adapter, _)| &adapter.blocks);
    let sets = blocks.map(|[ranks, _]| ranks.end.div_ceil(RANKS)).max().unwrap_or(0);

    // `[group, set of ranks, row, rank]`.
    let mut narrowed = vec![0.0; groups.len() * sets * ROWS * RANKS];
    pool::for_each_costly_row(&mut narrowed, ROWS * RANKS, RANKS * widths[1], |index, out| {
        let ((adapter, rows), first) = (&groups[index / sets], index % sets * RANKS);
        let is_read = |[ranks, outputs]: &[Range<usize>; 2]| {
            !overlap(ranks, &(first..first + RANKS)).is_empty()
                && !overlap(outputs, &(first_output..first_output + width)).is_empty()
        };
        if adapter.blocks.iter().any(is_read) {
            let last = values[adapter.down].len() / widths[1] - 1;
            let down = from_fn(|offset| row_of(adapter.down, last.min(first + offset)));
            for (out, &row) in out.as_chunks_mut().0.iter_mut().zip(rows) {
                *out = dots(cpu, row_of(1, row), down);
            }
        }
    });
    let factor = |group: usize, row: usize, rank: usize| {
        narrowed[((group * sets + rank / RANKS) * ROWS + row) * RANKS + rank % RANKS]
    };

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
            for first in ranks.clone().step_by(RANKS).filter(|_| !shared.is_empty()) {
                // A short set is filled up with its last rank, at a factor of 0.
                let rank = |offset: usize| (first + offset).min(ranks.end - 1);
                let up = from_fn(|offset| &row_of(adapter.up, rank(offset))[shared.clone()]);
                for (row, out) in outs.iter_mut().enumerate() {
                    let factors = from_fn(|offset| {
                        let index = first + offset;
                        if index < ranks.end { factor(group, row, index) } else { 0.0 }
                    });
                    let out = &mut out[shared.start - columns.start..][..shared.len()];
                    add_scaled(cpu, out, up, factors);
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

fn dots(cpu: Cpu, x: &[f32], rows: [&[f32]; RANKS]) -> [f32; RANKS] {
    assert!(rows.iter().all(|row| row.len() == x.len()));
    let (x, rest) = x.split_at(x.len() / LANES * LANES);
    // SAFETY: `cpu` vouches for the features, and no row is shorter than `x`.
    let sums = unsafe {
        if cpu.is_wide() { sum_by_lane::<Avx512>(x, rows) } else { sum_by_lane::<Avx2>(x, rows) }
    };
    from_fn(|rank| {
        let last = rest.iter().zip(&rows[rank][x.len()..]).map(|(x, weight)| x * weight);
        sums[rank].into_iter().chain(last).sum()
    })
}

/// Narrower vectors take the lanes in turns, so that the sums are the same.
///
/// # Safety
/// The processor has `L`, `x` is whole runs of [`LANES`], and each row is at least as long.
unsafe fn sum_by_lane<L: Lanes>(x: &[f32], rows: [&[f32]; RANKS]) -> [[f32; LANES]; RANKS] {
    // SAFETY: by the contract.
    unsafe {
        L::enabled(
            #[inline(always)]
            move || {
                let mut all = [[0.0; LANES]; RANKS];
                for lane in (0..LANES).step_by(L::COUNT) {
                    let mut sums = [L::splat(0.0); RANKS];
                    for at in (lane..x.len()).step_by(LANES) {
                        let x = L::load(x.as_ptr().add(at));
                        for rank in 0..RANKS {
                            let weights = L::load(rows[rank].as_ptr().add(at));
                            sums[rank] = L::multiply_add(x, weights, sums[rank]);
                        }
                    }
                    for rank in 0..RANKS {
                        L::store(all[rank].as_mut_ptr().add(lane), sums[rank]);
                    }
                }
                all
            },
        )
    }
}

fn add_scaled(cpu: Cpu, out: &mut [f32], rows: [&[f32]; RANKS], factors: [f32; RANKS]) {
    assert!(rows.iter().all(|row| row.len() == out.len()));
    // SAFETY: `cpu` vouches for the features, and no row is shorter than `out`.
    unsafe {
        if cpu.is_wide() {
            add_scaled_with::<Avx512>(out, rows, factors);
        } else {
            add_scaled_with::<Avx2>(out, rows, factors);
        }
    }
}

/// # Safety
/// The processor has `L`, and each row is at least as long as `out`.
unsafe fn add_scaled_with<L: Lanes>(out: &mut [f32], rows: [&[f32]; RANKS], factors: [f32; RANKS]) {
    // SAFETY: by the contract.
    unsafe {
        L::enabled(
            #[inline(always)]
            move || {
                let whole = out.len() / L::COUNT * L::COUNT;
                for at in (0..whole).step_by(L::COUNT) {
                    let mut sums = L::load(out.as_ptr().add(at));
                    for rank in 0..RANKS {
                        let weights = L::load(rows[rank].as_ptr().add(at));
                        sums = L::multiply_add(weights, L::splat(factors[rank]), sums);
                    }
                    L::store(out.as_mut_ptr().add(at), sums);
                }
                for at in whole..out.len() {
                    for rank in 0..RANKS {
                        out[at] = rows[rank][at].mul_add(factors[rank], out[at]);
                    }
                }
            },
        );
    }
}
