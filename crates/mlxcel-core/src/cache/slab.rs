//! Slabs: the KV caches of sequences of like length, side by side, so that one launch serves them all.

use std::ops::Range;

use mlx_rs::Array;

use super::AttentionPattern;
use super::kv::{TIME, join_with_room};
use crate::Result;
use crate::backend::ops::{join, narrow};

/// The most draft tokens of a sequence in one pass. A slab has this much room beyond a window.
pub(crate) const MAX_DRAFT_TOKENS: usize = 64;

/// A sequence's row in a slab.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Slot {
    /// The slab's length class: the most tokens that its sequences have.
    pub class: usize,
    pub index: i32,
}

/// Position `p` lies in column `p` modulo the number of columns, so a sliding window is a ring.
#[derive(Default)]
pub(crate) struct Slab {
    pub slots: usize,
    /// For each layer, buffers `[slots, H, columns, D]`.
    pub layers: Vec<Vec<Array>>,
}

impl Slab {
    /// One slot's entries at `positions`, as views unless they wrap around.
    pub fn entries(&self, layer: usize, slot: i32, positions: Range<i32>) -> Result<Vec<Array>> {
        let view = |buffer: &Array| {
            let row = narrow(buffer, 0, slot..slot + 1)?;
            let columns = buffer.dim(TIME);
            let first = positions.start % columns;
            let end = first + positions.len() as i32;
            let mut parts = vec![narrow(&row, TIME, first..end.min(columns))?];
            if end > columns {
                parts.push(narrow(&row, TIME, 0..end - columns)?);
            }
            join(&parts, TIME)
        };
        self.layers[layer].iter().map(view).collect()
    }
}

pub(super) fn columns(class: usize, pattern: AttentionPattern) -> i32 {
    let tokens =
        pattern.limit().map_or(class, |window| class.min(window as usize + MAX_DRAFT_TOKENS));
    pattern.entries(0..tokens as i32).end
}

/// A whole row that holds `entries`, the first of which is at position `start`. The rest is zeros,
/// since unfused attention would leak a masked NaN that an earlier sequence left.
pub(super) fn row(entries: &Array, start: i32, columns: i32) -> Result<Array> {
    let padded = join_with_room(vec![entries.clone()], columns - entries.dim(TIME))?;
    match columns - start % columns {
        cut if cut == columns => Ok(padded),
        cut => join(&[narrow(&padded, TIME, cut..columns)?, narrow(&padded, TIME, 0..cut)?], TIME),
    }
}
