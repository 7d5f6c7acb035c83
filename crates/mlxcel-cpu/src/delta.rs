//! The gated delta rule, as one node however long the input.

#![allow(unsafe_code)]

use std::cell::RefCell;

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::pool::{self, SharedOutput};
use crate::primitive::{are_floats, require};
use crate::tile::{COLUMNS, Scratch, Strided, transpose_into};
use crate::{Cpu, Result, math};

/// One feature of a key, for [`COLUMNS`] rows of a head's state. Each row goes through time on its own,
/// so with a lane for each, no sum crosses a vector.
type Cells = [f32; COLUMNS];

impl Cpu {
    /// Runs `state = exp(log_decay) · state`, `state += beta · (value − state · key) · keyᵀ` and
    /// `y = state · query` along `L`, and returns `y` and the last state in `f32`.
    ///
    /// Queries and keys are `[B, L, G, N]`, values `[B, L, H, P]`, `log_decay` and `beta`
    /// `[B, L, H]`, and `state` `[B, H, P, N]`.
    pub fn gated_delta(self, inputs: [&Array; 6]) -> Result<[Array; 2]> {
        let [queries, keys, values, log_decay, beta, state] = inputs;
        let fits = match (values.shape(), keys.shape()) {
            (&[batch, length, heads, width], &[_, _, groups @ (1..), size]) => {
                heads % groups == 0
                    && [queries, keys].iter().all(|x| x.shape() == [batch, length, groups, size])
                    && [log_decay, beta].iter().all(|x| x.shape() == [batch, length, heads])
                    && state.shape() == [batch, heads, width, size]
            }
            _ => false,
        };
        require(c"GatedDelta", fits && are_floats(&inputs), &inputs)?;
        self.launch_many(c"GatedDelta", kernel, self, &inputs, [values.shape(), state.shape()])
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(cpu: &Cpu, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
    let [queries, keys, values] = [0, 1, 2].map(|input| inputs[input].rows());
    let [log_decay, beta, initial] = [3, 4, 5].map(|input| inputs[input].dense_f32());
    let [_, _, groups, size] = inputs[1].dims();
    let [batch, length, heads, width] = inputs[2].dims();
    let [y, state] = outputs else { unreachable!("two outputs were launched") };
    let (y, state) = (SharedOutput::new(y), SharedOutput::new(state));
    let tasks_per_head = width.div_ceil(COLUMNS);
    pool::for_each(batch * heads * tasks_per_head, |task| {
        let (sequence, head) = (task / tasks_per_head / heads, task / tasks_per_head % heads);
        let first = task % tasks_per_head * COLUMNS;
        let rows = first..width.min(first + COLUMNS);
        let above = (sequence * heads + head) * width;
        let span = (above + rows.start) * size..(above + rows.end) * size;
        let group = head / (heads / groups);
        let key = |time: usize| &keys.from(&[sequence, time.min(length - 1), group])[..size];
        SCRATCH.with_borrow_mut(|scratch| {
            let memory = scratch.take(size * COLUMNS);
            transpose_into(memory, Strided::new(&initial[span.clone()], size), rows.len(), size);
            let cells = memory.as_chunks_mut().0;
            cpu.vectorised(
                #[inline(always)]
                || {
                    let mut recalled = recall(cells, key(0));
                    for time in 0..length {
                        let at = (sequence * length + time) * heads + head;
                        let decay = math::exp(log_decay[at]);
                        let mut update = [0.0; COLUMNS];
                        let values = &values.from(&[sequence, time, head])[rows.clone()];
                        for ((update, value), recalled) in
                            update.iter_mut().zip(values).zip(recalled)
                        {
                            *update = beta[at] * (value - decay * recalled);
                        }
                        let query = &queries.from(&[sequence, time, group])[..size];
                        let answer;
                        [answer, recalled] =
                            advance(cells, decay, update, [key(time), query, key(time + 1)]);
                        // SAFETY: each row of each sequence and head belongs to one task.
                        let y = unsafe { y.part(at * width + rows.start..at * width + rows.end) };
                        y.copy_from_slice(&answer[..rows.len()]);
                    }
                },
            );
            // SAFETY: as above.
            transpose_back(memory, unsafe { state.part(span) });
        });
    });
}

#[inline(always)]
fn recall(state: &[Cells], key: &[f32]) -> Cells {
    let mut recalled = [0.0; COLUMNS];
    for (cells, key) in state.iter().zip(key) {
        for row in 0..COLUMNS {
            recalled[row] = key.mul_add(cells[row], recalled[row]);
        }
    }
    recalled
}

/// Takes one token in. Returns what the new state recalls for its query, and for the next key.
#[inline(always)]
fn advance(state: &mut [Cells], decay: f32, update: Cells, vectors: [&[f32]; 3]) -> [Cells; 2] {
    let [key, query, next_key] = vectors;
    let (mut answer, mut recalled) = ([0.0; COLUMNS], [0.0; COLUMNS]);
    for (cells, ((&key, &query), &next_key)) in
        state.iter_mut().zip(key.iter().zip(query).zip(next_key))
    {
        for row in 0..COLUMNS {
            cells[row] = key.mul_add(update[row], decay * cells[row]);
            answer[row] = query.mul_add(cells[row], answer[row]);
            recalled[row] = next_key.mul_add(cells[row], recalled[row]);
        }
    }
    [answer, recalled]
}

/// From `[size, COLUMNS]` to `[rows, size]`.
#[target_feature(enable = "avx2,fma,f16c")]
fn transpose_back(memory: &[f32], state: &mut [f32]) {
    let size = memory.len() / COLUMNS;
    let mut square = [0.0; COLUMNS * COLUMNS];
    for (first, cells) in (0..).step_by(COLUMNS).zip(memory.chunks(COLUMNS * COLUMNS)) {
        let count = cells.len() / COLUMNS;
        transpose_into(&mut square, Strided::new(cells, COLUMNS), count, COLUMNS);
        for (row, part) in state.chunks_exact_mut(size).zip(square.chunks_exact(COLUMNS)) {
            row[first..first + count].copy_from_slice(&part[..count]);
        }
    }
}
