//! One sequence's share of a step.

use std::ops::Range;

use mlx_rs::Array;

use super::batch::Segment;
use crate::backend::ops::narrow;
use crate::backend::{Kernels, Visible};
use crate::cache::{AttentionPattern, KvCache, Sequence, State, TIME};
use crate::{Digest, Error, Result};

/// Takes queries `[B, H, L, D]` and the entries that they may see. Returns `[B, L, W]`.
pub(crate) type Attend<'a> = &'a dyn Fn(&Array, &[Array], Visible) -> Result<Array>;

/// What a query sees of its own image, if the model attends to images in both directions.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum ImageSight {
    /// No more than it would see of text.
    Causal,
    /// The image's later tokens too.
    #[default]
    Ahead,
    /// The whole image, even the tokens that have left the sliding window.
    Whole,
}

/// The last entry that a query sees.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub(crate) enum Reach {
    /// The query's own token.
    #[default]
    Own,
    /// The token before it. An assistant attends to the target model's KV cache, which has no entries
    /// for the queries' own tokens.
    Previous,
    /// The sequence's last token in this pass. Every query of a block sees the same entries.
    Block,
}

/// The entries that a layer attends to.
#[derive(Clone, Copy, Default)]
pub(crate) struct View<'a> {
    /// The earlier layer whose KV cache this layer uses, if it has none of its own.
    pub source: Option<usize>,
    pub images: ImageSight,
    pub reach: Reach,
    /// Whether the kernels skip the entries that no query sees, so that slicing them off is waste.
    pub takes_whole_buffers: bool,
    /// `[B, L, K]`: the only positions that each query sees, as in [`Visible::Chosen`].
    pub chosen: Option<&'a Array>,
}

/// A segment of the batch, with its sequence's state and its place among the packed rows.
pub(super) struct Span<'a> {
    pub sequence: &'a mut Sequence,
    pub positions: Range<i32>,
    pub rows: Range<i32>,
    /// The positions that will be read, and their rows once the others are dropped.
    wanted_positions: Range<i32>,
    wanted_rows: Range<i32>,
    pub draft_tokens: usize,
    pub adapter: Option<Digest>,
}

impl<'a> Span<'a> {
    /// The span whose rows follow those of `previous`.
    pub fn after(previous: Option<&Self>, segment: &Segment, sequence: &'a mut Sequence) -> Self {
        let row = previous.map_or(0, |span| span.rows.end);
        let wanted_row = previous.map_or(0, |span| span.wanted_rows.end);
        let as_i32 = |range: Range<usize>| range.start as i32..range.end as i32;
        Self {
            sequence,
            positions: as_i32(segment.positions()),
            rows: row..row + segment.length as i32,
            wanted_positions: as_i32(segment.wanted_positions()),
            wanted_rows: wanted_row..wanted_row + segment.wanted.len() as i32,
            draft_tokens: segment.draft_tokens,
            adapter: segment.adapter,
        }
    }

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
        self.sequence.slot.map(|slot| slot.class)
    }

    pub fn slot(&self) -> i32 {
        self.sequence.slot.map_or(0, |slot| slot.index)
    }

    /// Whether `next` lies in a later slot of the same slab, so that one launch can serve both.
    pub fn shares_a_slab_with(&self, next: &Self) -> bool {
        self.class().is_some() && self.class() == next.class() && self.slot() < next.slot()
    }

    /// Appends this span's rows of `entries` to the sequence's own buffers.
    pub fn append_kv(
        &mut self,
        layer: usize,
        entries: &[Array],
        pattern: AttentionPattern,
        kernels: &dyn Kernels,
    ) -> Result<()> {
        let own_rows = |entry: &Array| narrow(entry, TIME, self.rows.clone());
        let entries = entries.iter().map(own_rows).collect::<Result<Vec<_>>>()?;
        let position = self.positions.start;
        // A sliding window must be able to rewind the draft tokens of earlier passes too.
        let undo = self.draft_tokens.saturating_sub(self.rows.len()) as i32;
        let capacity = self.sequence.next_capacity(position as usize);
        let state = self.sequence.state(layer);
        if position == 0 {
            *state = State::Kv(KvCache::new(pattern, &entries));
        }
        match state {
            State::Kv(kv) => kv.write(&entries, position, undo, capacity, kernels),
            _ => Err(foreign_state()),
        }
    }

    /// The pools of `size` tokens that this span's tokens finish.
    pub fn finished_pools(&self, size: i32) -> Range<i32> {
        self.positions.start / size..self.positions.end / size
    }

    /// Appends the `entries` of those pools to the sequence's own buffers. `blank` is an entry of zeros.
    pub fn append_pools(
        &mut self,
        layer: usize,
        [entries, blank]: [&[Array]; 2],
        size: i32,
        kernels: &dyn Kernels,
    ) -> Result<()> {
        let positions = self.positions.clone();
        let capacity = self.sequence.next_capacity(positions.start as usize);
        if positions.start == 0 {
            *self.sequence.state(layer) =
                State::Kv(KvCache::new(AttentionPattern::Pooled(size), blank));
        }
        self.kv_mut(layer)?.write_pools(entries, blank, positions, capacity, kernels)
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
        let chosen = view.chosen.map(|chosen| narrow(chosen, 1, rows.clone())).transpose()?;
        let visible =
            chosen.as_ref().map_or(Visible::Ranges(&visible, seen.start), Visible::Chosen);
        attend(&narrow(queries, TIME, rows)?, &kv.entries(seen)?, visible)
    }

    /// The positions that the text token at `query` sees.
    pub fn reach_of(&self, query: i32, pattern: AttentionPattern, reach: Reach) -> Range<i32> {
        match reach {
            Reach::Own => pattern.first_visible(query)..query + 1,
            Reach::Previous => pattern.first_visible(query)..query,
            Reach::Block => pattern.first_visible(self.positions.start)..self.positions.end,
        }
    }

    fn seen_by(&self, query: i32, pattern: AttentionPattern, view: View) -> Range<i32> {
        if view.reach != Reach::Own {
            return self.reach_of(query, pattern, view.reach);
        }
        let first = pattern.first_visible(query);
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
