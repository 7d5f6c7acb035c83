//! One sequence's share of a step.

use std::ops::Range;

use mlx_rs::Array;

use super::kv::{KvCache, TIME};
use super::sequence::{Sequence, State};
use super::{AttentionPattern, ImageSight, SequenceId, View};
use crate::backend::ops::narrow;
use crate::backend::{Positions, Visible};
use crate::{Error, Result};

/// Takes queries `[B, H, L, D]` and the entries that they may see. Returns `[B, L, W]`.
pub(crate) type Attend<'a> = &'a dyn Fn(&Array, &[Array], Visible) -> Result<Array>;

pub(super) struct Span<'a> {
    pub id: SequenceId,
    pub sequence: &'a mut Sequence,
    pub positions: Range<i32>,
    /// Where it lies among the packed rows.
    pub rows: Range<i32>,
    pub extra_inputs: Option<Array>,
    /// The positions that will be read, and where they lie once the others are dropped.
    pub wanted_positions: Range<i32>,
    pub wanted_rows: Range<i32>,
    pub is_read: bool,
}

impl Span<'_> {
    /// The positions that a layer yields, and where they lie among its packed outputs.
    pub fn outputs(&self, is_narrowed: bool) -> (Range<i32>, Range<i32>) {
        if is_narrowed {
            (self.wanted_positions.clone(), self.wanted_rows.clone())
        } else {
            (self.positions.clone(), self.rows.clone())
        }
    }

    /// The wanted rows among the packed inputs.
    pub fn wanted_inputs(&self) -> Range<i32> {
        let shift = self.rows.start - self.positions.start;
        self.wanted_positions.start + shift..self.wanted_positions.end + shift
    }

    /// The length class of the slab that holds the sequence, if one does.
    pub fn class(&self) -> Option<usize> {
        self.sequence.seat.map(|seat| seat.class)
    }

    pub fn slot(&self) -> i32 {
        self.sequence.seat.map_or(0, |seat| seat.index)
    }

    /// Adds this span's rows of `entries` to the sequence's own buffers.
    pub fn append_kv(
        &mut self,
        layer: usize,
        entries: &[Array],
        pattern: AttentionPattern,
    ) -> Result<()> {
        let own = |entry: &Array| narrow(entry, TIME, self.rows.clone());
        let entries = entries.iter().map(own).collect::<Result<Vec<_>>>()?;
        let position = self.positions.start;
        let undo = self.sequence.tentative as i32;
        let capacity = self.sequence.next_capacity(position as usize);
        let state = self.sequence.state(layer);
        if position == 0 {
            *state = State::Kv(KvCache::new(pattern, &entries));
        }
        match state {
            State::Kv(kv) => kv.write(&entries, position, undo, capacity),
            _ => Err(foreign_state()),
        }
    }

    pub fn kv(&self, layer: usize) -> Result<&KvCache> {
        match self.sequence.layers.get(layer) {
            Some(State::Kv(kv)) => Ok(kv),
            _ => Err(foreign_state()),
        }
    }

    pub fn kv_mut(&mut self, layer: usize) -> Result<&mut KvCache> {
        match self.sequence.layers.get_mut(layer) {
            Some(State::Kv(kv)) => Ok(kv),
            _ => Err(foreign_state()),
        }
    }

    /// This span's outputs, given the queries of the whole step.
    pub fn attend(
        &self,
        layer: usize,
        view: View,
        is_narrowed: bool,
        queries: &Array,
        attend: Attend,
    ) -> Result<Array> {
        let kv = self.kv(layer)?;
        let (positions, rows) = self.outputs(is_narrowed);
        let mut visible: Vec<_> =
            positions.map(|query| self.seen_by(query, kv.pattern, view)).collect();
        let seen = if view.takes_whole_buffers {
            kv.start..kv.end_of_room()
        } else {
            visible[0].start..visible[visible.len() - 1].end
        };
        for keys in &mut visible {
            *keys = keys.start - seen.start..keys.end - seen.start;
        }
        let visible = Visible::Ranges(&visible, seen.start);
        attend(&narrow(queries, TIME, rows)?, &kv.read(seen)?, visible)
    }

    fn seen_by(&self, query: i32, pattern: AttentionPattern, view: View) -> Range<i32> {
        let first = pattern.first_visible(query);
        if view.is_ahead_of_source {
            return first..query;
        }
        if pattern == AttentionPattern::Bidirectional {
            return first..self.positions.end;
        }
        let image =
            self.sequence.content.bidirectional().find(|run| run.contains(&(query as usize)));
        let Some(image) = image else {
            return first..query + 1;
        };
        let end = self.positions.end.min(image.end as i32);
        match view.images {
            ImageSight::Causal => first..query + 1,
            ImageSight::Ahead => first..end,
            ImageSight::Whole => first.min(self.positions.start.max(image.start as i32))..end,
        }
    }
}

pub(super) fn foreign_state() -> Error {
    Error::input("the cache was filled by another model")
}

/// See `Step::grid_positions`.
pub(super) fn grid_positions(spans: &[Span], is_narrowed: bool) -> Vec<Positions> {
    let mut images = spans.iter().flat_map(|span| &span.sequence.content.images);
    if images.all(|image| image.grid.is_none()) {
        return Vec::new();
    }
    let rows = by_axis(spans, is_narrowed);
    let axes = if rows.iter().all(|row| *row == [row[0]; 3]) { 1 } else { 3 };
    (0..axes).map(|axis| Positions::new(rows.iter().map(|row| row[axis]).collect())).collect()
}

pub(super) fn by_axis(spans: &[Span], is_narrowed: bool) -> Vec<[i32; 3]> {
    let mut rows = Vec::new();
    for span in spans {
        let place = |index: i32| span.sequence.content.position_by_axis(index as usize);
        rows.extend(span.outputs(is_narrowed).0.map(|index| place(index).map(|at| at as i32)));
    }
    rows
}
