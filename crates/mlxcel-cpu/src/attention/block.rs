//! The attention of some queries to one block of keys, and the merging of blocks (online softmax).
//!
//! Blocks start at multiples of [`KEYS_PER_BLOCK`] in the sequence, and are merged in order. So a
//! query's result is the same bits whatever other queries run with it, and whichever thread takes a block.

use std::ops::Range;

use crate::buffer::Rows;
use crate::packed::{MAX_READ, Packed};
use crate::tile::{self, Ahead, COLUMNS, DEPTH, ROWS, STRIDE, Scratch, Strided};
use crate::{Cpu, math};

pub(super) const KEYS_PER_BLOCK: usize = DEPTH;

/// The keys, or the values, of every head.
pub(super) enum Entries<'a> {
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

/// A query's softmax over some keys is a record of floats: the weighted values, still to be divided
/// by the total weight; then padding, that total, and the largest score.
pub(super) fn record_len(value_width: usize) -> usize {
    value_width.next_multiple_of(COLUMNS) + 16
}

/// The record of no keys.
pub(super) fn clear(record: &mut [f32], sink: Option<f32>) {
    record.fill(0.0);
    *record.last_chunk_mut().expect("a record has both") =
        sink.map_or([0.0, f32::MIN], |score| [1.0, score]);
}

/// Adds the record of the next block to that of the blocks before it.
#[inline(always)]
pub(super) fn merge(record: &mut [f32], block: &[f32]) {
    let (Some((max, sums)), Some((&block_max, block_sums))) =
        (record.split_last_mut(), block.split_last())
    else {
        return;
    };
    if block_sums.last() == Some(&0.0) {
        return;
    }
    let larger = max.max(block_max);
    let (old, new) = (math::exp(*max - larger), math::exp(block_max - larger));
    for (sum, block_sum) in sums.iter_mut().zip(block_sums) {
        *sum = block_sum.mul_add(new, *sum * old);
    }
    *max = larger;
}

#[inline(always)]
pub(super) fn finish(record: &[f32], out: &mut [f32]) {
    let total = record[record.len() - 2];
    out.iter_mut().zip(record).for_each(|(out, sum)| *out = sum / total);
}

/// Queries that share keys.
pub(super) struct Queries<'a> {
    /// Scaled, as `[slices of a head, rows, STRIDE]`. Only heads wider than [`DEPTH`] need two.
    pub values: &'a [f32],
    pub visible: &'a [Range<usize>],
    /// The sequence and the key head that the queries attend to.
    pub head: [usize; 2],
}

pub(super) struct Seen<'a> {
    pub keys: Entries<'a>,
    pub values: Entries<'a>,
    pub width: usize,
    pub value_width: usize,
    pub soft_cap: Option<f32>,
    pub cpu: Cpu,
}

impl Seen<'_> {
    /// Hands `take` the number and the record of each query that may see any of `block`.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn attend(
        &self,
        queries: &Queries,
        block: Range<usize>,
        working: &mut Scratch,
        mut take: impl FnMut(usize, &[f32]),
    ) {
        let (rows, record_len) = (queries.visible.len(), record_len(self.value_width));
        let widest = self.width.max(self.value_width);
        let working =
            working.take(ROWS * (STRIDE + record_len) + (2 * widest + COLUMNS) * KEYS_PER_BLOCK);
        let (scores, working) = working.split_at_mut(ROWS * STRIDE);
        let (records, working) = working.split_at_mut(ROWS * record_len);
        let (last_values, working) = working.split_at_mut(COLUMNS * KEYS_PER_BLOCK);
        let (unpacked, panels) = working.split_at_mut(widest * KEYS_PER_BLOCK);

        // With few queries, memory is the limit. So the values are prefetched while the scores are worked
        // out, and the next block's keys while the values are weighed.
        let streams = rows < 6 && matches!(self.keys, Entries::Floats(_));
        let stream = |start: *const f32, offset: usize| {
            if streams { Ahead::Stream(start.wrapping_add(offset)) } else { Ahead::Nothing }
        };
        let keys = self.keys.block(queries.head, block.clone(), unpacked);
        for key in (0..block.len()).step_by(COLUMNS) {
            if !streams || block.start == queries.visible[0].start {
                keys.prefetch(key + COLUMNS, 0, COLUMNS, self.width);
            }
            let count = COLUMNS.min(block.len() - key);
            tile::transpose_into(
                &mut panels[key * self.width..],
                keys.from(key, 0),
                count,
                self.width,
            );
        }
        let next_keys = keys.values.as_ptr().wrapping_add(block.len() * keys.stride);
        let values = self.values.block(queries.head, block.clone(), unpacked);
        if !streams {
            values.prefetch(0, 0, block.len(), self.value_width);
        }
        let (whole_columns, left) =
            (self.value_width / COLUMNS * COLUMNS, self.value_width % COLUMNS);
        if left > 0 {
            for (key, out) in last_values.chunks_exact_mut(COLUMNS).enumerate().take(block.len()) {
                out[..left].copy_from_slice(&values.from(key, whole_columns).values[..left]);
            }
        }

        for (first, visible) in (0..).step_by(ROWS).zip(queries.visible.chunks(ROWS)) {
            let seen = hull(visible);
            if seen.end <= block.start || block.end <= seen.start {
                continue;
            }
            let count = seen.end.min(block.end) - block.start;
            let records = &mut records[..visible.len() * record_len];
            records.fill(0.0);
            scores[..visible.len() * STRIDE].fill(0.0);
            for key in (0..count).step_by(COLUMNS) {
                for (slice, start) in (0..self.width).step_by(DEPTH).enumerate() {
                    let keys = Strided::new(&panels[key * self.width + start * COLUMNS..], COLUMNS);
                    let queries = &queries.values[(slice * rows + first) * STRIDE..];
                    let size = [visible.len(), DEPTH.min(self.width - start)];
                    let ahead = stream(values.values.as_ptr(), key * self.width + start * COLUMNS);
                    tile::accumulate(
                        self.cpu,
                        queries,
                        keys,
                        (&mut scores[key..], STRIDE),
                        size,
                        ahead,
                    );
                }
            }
            self.cpu.vectorised(
                #[inline(always)]
                || {
                    let by_row =
                        scores.chunks_exact_mut(STRIDE).zip(records.chunks_exact_mut(record_len));
                    for (visible, (scores, record)) in visible.iter().zip(by_row) {
                        let within = |key: usize| key.saturating_sub(block.start).min(count);
                        let in_block = within(visible.start)..within(visible.end);
                        record[record_len - 2..].copy_from_slice(&weigh(
                            &mut scores[..count],
                            in_block,
                            self.soft_cap,
                        ));
                    }
                },
            );
            for column in (0..self.value_width).step_by(COLUMNS) {
                let values = if column < whole_columns {
                    values.from(0, column)
                } else {
                    Strided::new(last_values, COLUMNS)
                };
                let sums = (&mut records[column..], record_len);
                tile::accumulate(
                    self.cpu,
                    scores,
                    values,
                    sums,
                    [visible.len(), count],
                    stream(next_keys, column * count),
                );
            }
            (first..)
                .zip(records.chunks_exact(record_len))
                .for_each(|(row, record)| take(row, record));
        }
    }
}

/// The keys from the first to the last that any of these queries sees.
pub(super) fn hull(visible: &[Range<usize>]) -> Range<usize> {
    visible.iter().cloned().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

/// Turns the `visible` scores into weights, and the others into 0. Returns the weights' total, and
/// the score that a weight of 1 stands for.
#[inline(always)]
fn weigh(scores: &mut [f32], visible: Range<usize>, soft_cap: Option<f32>) -> [f32; 2] {
    scores[..visible.start].fill(0.0);
    scores[visible.end..].fill(0.0);
    let scores = &mut scores[visible];
    if let Some(cap) = soft_cap {
        for score in scores.iter_mut() {
            *score = cap * math::tanh(*score / cap);
        }
    }
    let max = math::max(scores).max(f32::MIN);
    for score in scores.iter_mut() {
        *score = math::exp(*score - max);
    }
    [math::sum_of(scores, |weight| weight), max]
}
