//! Attention a block of keys at a time, so that the scores of a long context never exist at once.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use mlx_rs::Array;

use crate::buffer::{Buffer, Rows};
use crate::packed::{MAX_READ, Packed};
use crate::pool::{self, SharedOutput};
use crate::primitive::{are_floats, require};
use crate::tile::{self, COLUMNS, DEPTH, ROWS, STRIDE, Scratch, Strided};
use crate::{Cpu, Mode, Result, Weight, math};

const QUERIES_PER_TASK: usize = 16 * ROWS;
const KEYS_PER_BLOCK: usize = DEPTH;

struct Settings {
    scale: f32,
    soft_cap: Option<f32>,
    /// Whether the last input holds them.
    has_sinks: bool,
    visible: Vec<Range<usize>>,
    /// Bits and group size.
    packing: Option<(usize, usize)>,
    cpu: Cpu,
}

impl Cpu {
    /// Attends `[B, H, L, D]` queries to `[B, Hk, S, D]` keys and `[B, Hk, S, Dv]` values, and
    /// returns `[B, L, H · Dv]`. Query `i` sees the keys in `visible[i]`. Keys and values may both
    /// be quantised, in the same way. `sinks`, `[H]`, are scores that have no value.
    pub fn attention(
        self,
        queries: &Array,
        seen: [Weight; 2],
        scale: f32,
        soft_cap: Option<f32>,
        sinks: Option<&Array>,
        visible: &[Range<i32>],
    ) -> Result<Array> {
        let mut inputs = vec![queries];
        inputs.extend(seen.iter().flat_map(Weight::arrays));
        inputs.extend(sinks);
        let [packing, value_packing] = seen.map(|seen| {
            seen.packing.map(|packing| (packing.bits as usize, packing.group as usize))
        });
        let [keys, values] = seen;
        let value_width = match (queries.shape(), keys.values.shape(), values.values.shape()) {
            (
                &[batch, heads, length, width],
                &[same, key_heads @ (1..), key_count, _],
                &[ref leading @ .., stored],
            ) => {
                let value_width = if packing.is_some() { width } else { stored };
                let fits = same == batch
                    && leading == [batch, key_heads, key_count]
                    && heads % key_heads == 0
                    && sinks.is_none_or(|sinks| sinks.shape() == [heads] && are_floats(&[sinks]))
                    && packing == value_packing
                    && seen
                        .iter()
                        .flat_map(|seen| seen.packing)
                        .all(|own| own.mode == Mode::Affine)
                    && keys.inputs() == Some(width)
                    && values.inputs() == Some(value_width)
                    && visible.len() == length as usize
                    && visible.iter().all(|keys| {
                        0 <= keys.start && keys.start < keys.end && keys.end <= key_count
                    });
                fits.then_some(value_width)
            }
            _ => None,
        };
        require(c"Attention", value_width.is_some() && are_floats(&[queries]), &inputs)?;
        let visible = visible.iter().map(|keys| keys.start as usize..keys.end as usize).collect();
        let shape = [queries.dim(0), queries.dim(2), queries.dim(1) * value_width.unwrap_or(0)];
        self.launch(
            c"Attention",
            kernel,
            Settings { scale, soft_cap, has_sinks: sinks.is_some(), visible, packing, cpu: self },
            &inputs,
            &shape,
        )
    }
}

/// The keys, or the values, of every head.
enum Entries<'a> {
    Floats(Rows<'a>),
    Packed(Packed<'a>, [usize; 4]),
}

impl Entries<'_> {
    /// The entries of one head at `positions`, unpacked into `room` if they must be.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn block<'a>(
        &'a self,
        [sequence, head]: [usize; 2],
        positions: Range<usize>,
        room: &'a mut [f32],
    ) -> Strided<'a> {
        match self {
            Self::Floats(rows) => {
                Strided::new(rows.from(&[sequence, head, positions.start]), rows.stride(2))
            }
            Self::Packed(packed, [_, heads, length, width]) => {
                let start = ((sequence * heads + head) * length + positions.start) * width;
                for (index, out) in room[..positions.len() * width].chunks_mut(MAX_READ).enumerate()
                {
                    packed.read(start + index * MAX_READ, out);
                }
                Strided::new(room, *width)
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(settings: &Settings, inputs: &[Buffer], outputs: &mut [&mut [f32]]) {
    let (queries, [batch, heads, length, width]) = (inputs[0].rows(), inputs[0].dims());
    let ([_, key_heads, key_count, _], value_width) =
        (inputs[1].dims(), outputs[0].len() / (batch * heads * length));
    let [keys, values] = [0, 1].map(|side| match settings.packing {
        None => Entries::Floats(inputs[1 + side].rows()),
        Some((bits, group)) => Entries::Packed(
            Packed::new(&inputs[1 + 3 * side..], bits, group),
            [batch, key_heads, key_count, width],
        ),
    });
    let sinks = settings.has_sinks.then(|| inputs[inputs.len() - 1].dense_f32());
    // The heads that share keys go through them together: a row is a position and one such head.
    let sharing = heads / key_heads;
    let rows_per_task = QUERIES_PER_TASK.min((batch * heads * length).div_ceil(pool::threads()));
    let tasks_per_head = (length * sharing).div_ceil(rows_per_task);

    thread_local!(static SCRATCH: RefCell<[Scratch; 3]> = RefCell::default());
    let output = SharedOutput::new(outputs[0]);
    pool::for_each(batch * key_heads * tasks_per_head, |task| {
        let (sequence, key_head) =
            (task / tasks_per_head / key_heads, task / tasks_per_head % key_heads);
        // Late queries see the most keys. Starting with them evens out the threads' finish.
        let first = (tasks_per_head - 1 - task % tasks_per_head) * rows_per_task;
        let rows = (first..(first + rows_per_task).min(length * sharing))
            .map(|row| (row / sharing, key_head * sharing + row % sharing));
        SCRATCH.with_borrow_mut(|[scaled, sums, working]| {
            // As `[slices of a head, rows, STRIDE]`. Only latent attention has heads that need two.
            let scaled = scaled.take(width.div_ceil(DEPTH) * rows.len() * STRIDE);
            for (row, (position, head)) in rows.clone().enumerate() {
                for (slice, query) in
                    queries.from(&[sequence, head, position])[..width].chunks(DEPTH).enumerate()
                {
                    let out = &mut scaled[(slice * rows.len() + row) * STRIDE..];
                    out.iter_mut()
                        .zip(query)
                        .for_each(|(out, query)| *out = query * settings.scale);
                }
            }
            let padded_width = value_width.next_multiple_of(COLUMNS);
            let sums = sums.take(rows.len() * padded_width);
            let head = Head {
                keys: &keys,
                values: &values,
                index: [sequence, key_head],
                width,
                value_width,
                settings,
            };
            let mut softmaxes: Vec<_> = rows
                .clone()
                .map(|(position, head)| {
                    Softmax::over(
                        &settings.visible[position],
                        sinks.as_ref().map(|sinks| sinks[head]),
                    )
                })
                .collect();
            head.attend(scaled, &mut softmaxes, sums, working);
            for (((position, head), sums), softmax) in
                rows.zip(sums.chunks_exact(padded_width)).zip(softmaxes)
            {
                let start = ((sequence * length + position) * heads + head) * value_width;
                // SAFETY: each position and head belongs to one task.
                let out = unsafe { output.part(start..start + value_width) };
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / softmax.total);
            }
        });
    });
}

struct Head<'a> {
    keys: &'a Entries<'a>,
    values: &'a Entries<'a>,
    index: [usize; 2],
    width: usize,
    value_width: usize,
    settings: &'a Settings,
}

impl Head<'_> {
    /// Leaves each query's weighted values in `sums`, still to be divided by its softmax's total.
    #[target_feature(enable = "avx2,fma,f16c")]
    fn attend(
        &self,
        queries: &[f32],
        softmaxes: &mut [Softmax],
        sums: &mut [f32],
        working: &mut Scratch,
    ) {
        let (rows, padded_width) = (softmaxes.len(), sums.len() / softmaxes.len());
        let (&Settings { cpu, soft_cap, .. }, widest) =
            (self.settings, self.width.max(self.value_width));
        let working = working.take(ROWS * STRIDE + (2 * widest + COLUMNS) * KEYS_PER_BLOCK);
        let (scores, working) = working.split_at_mut(ROWS * STRIDE);
        let (last_values, working) = working.split_at_mut(COLUMNS * KEYS_PER_BLOCK);
        let (unpacked, panels) = working.split_at_mut(widest * KEYS_PER_BLOCK);
        let (all, whole_columns) = (seen_by(softmaxes), self.value_width / COLUMNS * COLUMNS);
        sums.fill(0.0);
        for first in all.clone().step_by(KEYS_PER_BLOCK) {
            let block = first..all.end.min(first + KEYS_PER_BLOCK);
            let keys = self.keys.block(self.index, block.clone(), unpacked);
            for key in (0..block.len()).step_by(COLUMNS) {
                keys.prefetch(key + COLUMNS, 0, COLUMNS, self.width);
                tile::transpose_into(
                    &mut panels[key * self.width..],
                    keys.from(key, 0),
                    COLUMNS.min(block.len() - key),
                    self.width,
                );
            }
            let values = self.values.block(self.index, block.clone(), unpacked);
            values.prefetch(0, 0, block.len(), self.value_width);
            let left = self.value_width - whole_columns;
            for (key, out) in last_values.chunks_exact_mut(COLUMNS).enumerate().take(if left > 0 {
                block.len()
            } else {
                0
            }) {
                out[..left].copy_from_slice(&values.from(key, whole_columns).values[..left]);
            }

            let tiles = softmaxes.chunks_mut(ROWS).zip(sums.chunks_mut(ROWS * padded_width));
            for (row, (softmaxes, sums)) in (0..).step_by(ROWS).zip(tiles) {
                let (seen, tile_rows) = (seen_by(softmaxes), softmaxes.len());
                if seen.end <= block.start || block.end <= seen.start {
                    continue;
                }
                let count = seen.end.min(block.end) - first;
                scores
                    .chunks_exact_mut(STRIDE)
                    .take(tile_rows)
                    .for_each(|scores| scores[..KEYS_PER_BLOCK].fill(0.0));
                for key in (0..count).step_by(COLUMNS) {
                    for (slice, start) in (0..self.width).step_by(DEPTH).enumerate() {
                        let keys =
                            Strided::new(&panels[key * self.width + start * COLUMNS..], COLUMNS);
                        let queries = &queries[(slice * rows + row) * STRIDE..];
                        tile::accumulate(
                            cpu,
                            queries,
                            keys,
                            (&mut scores[key..], STRIDE),
                            [tile_rows, DEPTH.min(self.width - start)],
                            None,
                        );
                    }
                }
                cpu.vectorised(
                    #[inline(always)]
                    || {
                        let by_row = scores
                            .chunks_exact_mut(STRIDE)
                            .zip(sums.chunks_exact_mut(padded_width));
                        for (softmax, (scores, sums)) in softmaxes.iter_mut().zip(by_row) {
                            softmax.weigh(first, &mut scores[..count], soft_cap, sums);
                        }
                    },
                );
                for column in (0..self.value_width).step_by(COLUMNS) {
                    let values = if column < whole_columns {
                        values.from(0, column)
                    } else {
                        Strided::new(last_values, COLUMNS)
                    };
                    tile::accumulate(
                        cpu,
                        scores,
                        values,
                        (&mut sums[column..], padded_width),
                        [tile_rows, count],
                        None,
                    );
                }
            }
        }
    }
}

/// The keys from the first to the last that any of these queries sees.
fn seen_by(softmaxes: &[Softmax]) -> Range<usize> {
    let ranges = softmaxes.iter().map(|softmax| softmax.visible.clone());
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

/// One query's softmax over the blocks seen so far.
struct Softmax {
    visible: Range<usize>,
    max: f32,
    total: f32,
}

impl Softmax {
    fn over(visible: &Range<usize>, sink: Option<f32>) -> Self {
        let (max, total) = sink.map_or((f32::MIN, 0.0), |score| (score, 1.0));
        Self { visible: visible.clone(), max, total }
    }

    /// Turns the scores of the keys from `first` on into weights, and rescales `sums` to match.
    #[inline(always)]
    fn weigh(&mut self, first: usize, scores: &mut [f32], soft_cap: Option<f32>, sums: &mut [f32]) {
        let [start, end] = [self.visible.start, self.visible.end]
            .map(|key| key.saturating_sub(first).min(scores.len()));
        scores[..start].fill(0.0);
        scores[end..].fill(0.0);
        let scores = &mut scores[start..end];
        if let Some(cap) = soft_cap {
            for score in scores.iter_mut() {
                *score = cap * math::tanh(*score / cap);
            }
        }
        let max = math::max(scores).max(self.max);
        if max > self.max {
            let shrink = math::exp(self.max - max);
            sums.iter_mut().for_each(|sum| *sum *= shrink);
            (self.max, self.total) = (max, self.total * shrink);
        }
        for score in scores.iter_mut() {
            *score = math::exp(*score - max);
        }
        self.total += math::sum_of(scores, |weight| weight);
    }
}
