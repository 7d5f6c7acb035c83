//! The attention of some queries to one block of keys, and the merging of blocks (online softmax).
//!
//! Blocks start at multiples of [`KEYS_PER_BLOCK`] in the sequence, and are merged in order. So a
//! query's result is the same bits whatever other queries run with it, and whichever thread takes a block.

use std::ops::Range;

use super::panels::{KeyPanels, ValuePanels};
use crate::buffer::Rows;
use crate::convert::round_to_pairs;
use crate::lanes::Scalar;
use crate::packed::{MAX_READ, Packed};
use crate::panel::{COLUMNS, Panel, Scratch, Strided};
use crate::tile::{self, Ahead, DEPTH, Products, ROWS, STRIDE};
use crate::{Cpu, math};

pub(super) const KEYS_PER_BLOCK: usize = DEPTH;

/// The keys, or the values, of every head.
pub(super) enum Entries<'a> {
    Floats(Rows<'a, u8>, Scalar),
    Packed(Packed<'a>, [usize; 4]),
}

impl Entries<'_> {
    /// The entries of one head at `positions`, or at those of the `chosen` ones. They are copied or
    /// unpacked into `room` if they must be.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn block<'a>(
        &'a self,
        [sequence, head]: [usize; 2],
        positions: Range<usize>,
        chosen: Option<&[usize]>,
        room: &'a mut [f32],
    ) -> Panel<'a> {
        match (self, chosen) {
            (Self::Floats(rows, scalar), None) => {
                let bytes = rows.from(&[sequence, head, positions.start]);
                Panel { bytes: Strided::new(bytes, rows.stride(2)), scalar: *scalar }
            }
            (Self::Floats(rows, scalar), Some(chosen)) => {
                let copies = bytemuck::cast_slice_mut(room).chunks_exact_mut(rows.width());
                for (copy, &position) in copies.zip(&chosen[positions]) {
                    copy.copy_from_slice(&rows.from(&[sequence, head, position])[..rows.width()]);
                }
                Panel::packed(room, rows.width() / scalar.bytes(), *scalar)
            }
            (Self::Packed(packed, [_, heads, length, width]), _) => {
                let unpack = |position: usize, out: &mut [f32]| {
                    let start = ((sequence * heads + head) * length + position) * width;
                    for (index, out) in out.chunks_mut(MAX_READ).enumerate() {
                        packed.read(start + index * MAX_READ, out);
                    }
                };
                let used = &mut room[..positions.len() * width];
                match chosen {
                    None => unpack(positions.start, used),
                    Some(chosen) => {
                        used.chunks_exact_mut(*width)
                            .zip(&chosen[positions])
                            .for_each(|(out, &at)| unpack(at, out));
                    }
                }
                Panel::packed(room, *width, Scalar::F32)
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
    /// The number of the first query among all that attend to this key head.
    pub first_row: usize,
    pub visible: &'a [Range<usize>],
    /// The sequence and the key head that the queries attend to.
    pub head: [usize; 2],
    /// The only keys that the queries see, if an indexer has chosen them. `visible` then counts these.
    pub chosen: Option<&'a [usize]>,
}

impl Queries<'_> {
    /// Adds to `scores`, `[rows, STRIDE]`, the products of `rows` with the first `count` of `keys`.
    /// `ahead` says what to prefetch meanwhile, given a key and a place within it.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn score(
        &self,
        how: (Cpu, Products),
        rows: Range<usize>,
        (keys, count): (&mut KeyPanels<'_>, usize),
        scores: &mut [f32],
        ahead: impl Fn(usize, usize) -> Ahead<'static>,
    ) {
        let depth = keys.size[1];
        for key in (0..count).step_by(COLUMNS) {
            let panel = keys.from(key);
            for (slice, start) in (0..depth).step_by(DEPTH).enumerate() {
                let queries = &self.values[(slice * self.visible.len() + rows.start) * STRIDE..];
                let size = [rows.len(), DEPTH.min(depth - start)];
                let sums = (&mut scores[key..], STRIDE);
                tile::accumulate(
                    how,
                    queries,
                    panel.from(start, 0),
                    sums,
                    size,
                    ahead(key, start * COLUMNS),
                );
            }
        }
    }
}

/// What is added to a score for the distance from its query to its key.
#[derive(Clone, Copy)]
pub(super) struct Biases<'a> {
    /// `span` values for each query head, or for each query.
    pub table: &'a [f32],
    pub span: usize,
    /// The query heads for each key head.
    pub sharing: usize,
    /// `None` if each head has one row, with distance 0 in its middle. Otherwise the numbers of query heads
    /// and of positions, each with a row that starts at the query's own key and goes back.
    pub by_query: Option<[usize; 2]>,
}

impl Biases<'_> {
    /// Adds to the `scores` of one row of a sequence's key head, which begin at `first_key`. The last key
    /// that the row sees is `own`.
    #[inline(always)]
    fn add(
        self,
        [sequence, key_head]: [usize; 2],
        row: usize,
        [first_key, own]: [usize; 2],
        scores: &mut [f32],
    ) {
        let (head, position) = (key_head * self.sharing + row % self.sharing, row / self.sharing);
        let Some([heads, positions]) = self.by_query else {
            let biases = &self.table[head * self.span + self.span / 2 + first_key - position..];
            return scores.iter_mut().zip(biases).for_each(|(score, bias)| *score += bias);
        };
        let biases = &self.table[((sequence * heads + head) * positions + position) * self.span..];
        for (score, key) in scores.iter_mut().zip(first_key..=own) {
            *score += biases[(own - key).min(self.span - 1)];
        }
    }
}

pub(super) struct Seen<'a> {
    pub keys: Entries<'a>,
    pub values: Entries<'a>,
    pub width: usize,
    pub value_width: usize,
    pub soft_cap: Option<f32>,
    pub biases: Option<Biases<'a>>,
    pub products: Products,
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
        let entries_room = (self.width.max(self.value_width) + COLUMNS) * KEYS_PER_BLOCK;
        let working = working.take(ROWS * (2 * STRIDE + record_len) + 4 * entries_room);
        let (scores, working) = working.split_at_mut(ROWS * STRIDE);
        let (rounded, working) = working.split_at_mut(ROWS * STRIDE);
        let (records, working) = working.split_at_mut(ROWS * record_len);
        let mut rooms = working.chunks_exact_mut(entries_room);
        let mut room = || rooms.next().expect("there are four");
        let keys = self.keys.block(queries.head, block.clone(), queries.chosen, room());
        let values = self.values.block(queries.head, block.clone(), queries.chosen, room());

        // With few queries, memory is the limit. So the values are prefetched while the scores are worked
        // out, and the next block's keys while the values are weighed.
        let streams = rows < 6 && matches!(self.keys, Entries::Floats(..));
        let stream = |from: Panel, row: usize, more: usize| {
            let offset = row * from.bytes.stride + more * from.scalar.bytes();
            let start = from.bytes.values.as_ptr().wrapping_add(offset);
            if streams { Ahead::Stream(start) } else { Ahead::Nothing }
        };
        if !streams {
            values.prefetch(0..block.len(), self.value_width);
        }
        let (how, per_word) = ((self.cpu, self.products), self.products.per_word());
        let prefetches = !streams || block.start == queries.visible[0].start;
        let mut key_panels = KeyPanels {
            keys: if per_word == 2 { Panel { scalar: Scalar::F32, ..keys } } else { keys },
            size: [block.len(), self.width / per_word],
            room: room(),
            is_read_again: rows > ROWS,
            prefetches,
            transposed: 0,
        };
        let value_panels = self.cpu.vectorised(
            #[inline(always)]
            || ValuePanels::new(values, [block.len(), self.value_width], self.products, room()),
        );

        for (first, visible) in (0..).step_by(ROWS).zip(queries.visible.chunks(ROWS)) {
            let seen = hull(visible);
            if seen.end <= block.start || block.end <= seen.start {
                continue;
            }
            let count = seen.end.min(block.end) - block.start;
            let records = &mut records[..visible.len() * record_len];
            records.fill(0.0);
            scores[..visible.len() * STRIDE].fill(0.0);
            let ahead = |key, more| stream(values, key, more);
            queries.score(
                how,
                first..first + visible.len(),
                (&mut key_panels, count),
                scores,
                ahead,
            );
            self.cpu.vectorised(
                #[inline(always)]
                || {
                    let by_row =
                        scores.chunks_exact_mut(STRIDE).zip(records.chunks_exact_mut(record_len));
                    let rows = (queries.first_row + first..).zip(visible);
                    for ((row, visible), (scores, record)) in rows.zip(by_row) {
                        if let Some(biases) = self.biases {
                            biases.add(
                                queries.head,
                                row,
                                [block.start, visible.end - 1],
                                &mut scores[..count],
                            );
                        }
                        let within = |key: usize| key.saturating_sub(block.start).min(count);
                        let in_block = within(visible.start)..within(visible.end);
                        let totals = weigh(&mut scores[..count], in_block, self.soft_cap);
                        record[record_len - 2..].copy_from_slice(&totals);
                    }
                },
            );
            let mut weights = &*scores;
            if self.products == Products::Pairs {
                let by_row = scores.chunks_exact(STRIDE).zip(rounded.chunks_exact_mut(STRIDE));
                for (scores, out) in by_row.take(visible.len()) {
                    round_to_pairs(self.cpu, &scores[..count], out);
                }
                weights = rounded;
            }
            for column in (0..self.value_width).step_by(COLUMNS) {
                let sums = (&mut records[column..], record_len);
                let size = [visible.len(), count.div_ceil(per_word)];
                let ahead = stream(keys, block.len(), column * count);
                tile::accumulate(how, weights, value_panels.from(column), sums, size, ahead);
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
