//! The sequences whose caches one launch can read: those that share a slab, or one with its own buffers.

use mlx_rs::Array;

use super::cells::Cells;
use super::slab::SlabPass;
use super::span::Span;
use crate::Result;
use crate::backend::ops::narrow;
use crate::cache::TIME;

/// Some sequences of a step, for a layer that reads its caches in a way of its own.
pub(crate) struct Readers<'a> {
    pub cells: Cells,
    pub(super) first: &'a Span<'a>,
    pub(super) slab: Option<&'a SlabPass<'a>>,
    pub(super) layer: usize,
}

/// The part of a KV cache that some queries may need.
pub(crate) struct Entries {
    /// Each is `[slots, H, columns, D]`.
    pub buffers: Vec<Array>,
    first: i32,
    ring: i32,
}

impl Entries {
    /// The column of the token at `position`.
    pub fn column(&self, position: i32) -> i32 {
        (position - self.first) % self.ring
    }
}

impl Readers<'_> {
    /// The entries of the running layer's state with this index.
    pub fn entries(&self, state: usize) -> Result<Entries> {
        let kv = self.first.kv(self.layer + state)?;
        let positions = self.cells.positions.iter().copied();
        let end = positions.clone().max().unwrap_or(0) + 1;
        let Some(slab) = self.slab else {
            let first = kv.pattern.first_visible(positions.min().unwrap_or(0));
            return Ok(Entries { buffers: kv.entries(first..end)?, first, ring: i32::MAX });
        };
        let whole = slab.arrays_of(self.layer + state);
        let ring = whole[0].dim(TIME);
        let used = 0..ring.min(kv.pattern.entries(0..end).end);
        let view =
            |buffer| narrow(&narrow(buffer, 0, self.cells.slots.clone())?, TIME, used.clone());
        Ok(Entries { buffers: whole.iter().map(view).collect::<Result<_>>()?, first: 0, ring })
    }
}
