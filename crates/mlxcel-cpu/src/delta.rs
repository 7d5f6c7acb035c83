//! The gated delta rule, as one node however long the input.

#![allow(unsafe_code)]

use mlx_rs::Array;

use crate::buffer::Buffer;
use crate::pool::{self, SharedOutput};
use crate::primitive::{are_floats, require};
use crate::{Cpu, Result, math};

/// Each row of a head's state goes through time on its own. This many stay in the nearest cache.
const ROWS_PER_TASK: usize = 32;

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

fn kernel(cpu: &Cpu, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let [queries, keys, values] = [0, 1, 2].map(|input| inputs[input].rows());
    let [log_decay, beta, initial] = [3, 4, 5].map(|input| inputs[input].dense_f32());
    let [_, _, groups, size] = inputs[1].dims();
    let [batch, length, heads, width] = inputs[2].dims();
    let [y, state] = outputs else { unreachable!("two outputs were launched") };
    let (y, state) = (SharedOutput::new(y), SharedOutput::new(state));
    let tasks_per_head = width.div_ceil(ROWS_PER_TASK);
    pool::for_each(batch * heads * tasks_per_head, |task| {
        let (sequence, head) = (task / tasks_per_head / heads, task / tasks_per_head % heads);
        let first = task % tasks_per_head * ROWS_PER_TASK;
        let rows = first..width.min(first + ROWS_PER_TASK);
        let above = (sequence * heads + head) * width;
        let span = (above + rows.start) * size..(above + rows.end) * size;
        // SAFETY: each row of each sequence and head belongs to one task.
        let state = unsafe { state.part(span.clone()) };
        state.copy_from_slice(&initial[span]);
        for time in 0..length {
            let at = (sequence * length + time) * heads + head;
            let group = [sequence, time, head / (heads / groups)];
            let token = Token {
                query: &queries.from(&group)[..size],
                key: &keys.from(&group)[..size],
                values: &values.from(&[sequence, time, head])[rows.clone()],
                log_decay: log_decay[at],
                beta: beta[at],
            };
            // SAFETY: as above.
            let y = unsafe { y.part(at * width + rows.start..at * width + rows.end) };
            cpu.vectorised(
                #[inline(always)]
                || token.advance(state, y),
            );
        }
    });
}

struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    /// One for each row of the state.
    values: &'a [f32],
    log_decay: f32,
    beta: f32,
}

impl Token<'_> {
    #[inline(always)]
    fn advance(&self, state: &mut [f32], y: &mut [f32]) {
        let decay = math::exp(self.log_decay);
        let rows = state.chunks_exact_mut(self.key.len());
        for ((row, value), y) in rows.zip(self.values).zip(y) {
            let update = self.beta * (value - decay * math::dot(row, self.key));
            for (cell, key) in row.iter_mut().zip(self.key) {
                *cell = update.mul_add(*key, decay * *cell);
            }
            *y = math::dot(row, self.query);
        }
    }
}
