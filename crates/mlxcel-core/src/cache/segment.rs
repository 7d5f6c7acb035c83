//! A step as plain numbers, from which another host starts the same one.

use std::collections::HashSet;
use std::ops::Range;

use mlx_rs::Array;
use serde::{Deserialize, Serialize};

use super::replay::out_of_step;
use super::slab_pass::SlabPass;
use super::span::Span;
use super::{Cache, ImageSpan, Input, SequenceId, Step};
use crate::{Error, Result};

/// One sequence's rows of a step.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Segment {
    pub id: SequenceId,
    pub position: usize,
    pub length: usize,
    pub wanted: Range<usize>,
    pub is_read: bool,
    pub expected_len: usize,
    pub is_guessing: bool,
    /// Those that change what a layer does.
    pub images: Vec<ImageSpan>,
}

impl Segment {
    fn of(span: &Span) -> Self {
        let position = span.positions.start as usize;
        let wanted = &span.wanted_positions;
        let images = span.sequence.content.images.iter();
        Self {
            id: span.id,
            position,
            length: span.rows.len(),
            wanted: wanted.start as usize - position..wanted.end as usize - position,
            is_read: span.is_read,
            expected_len: span.sequence.expected_len,
            is_guessing: span.sequence.is_guessing,
            images: images
                .filter(|image| image.bidirectional || image.grid.is_some())
                .cloned()
                .collect(),
        }
    }

    /// Whether it lies within a sequence of `max_tokens`, with images that fill their positions.
    pub fn is_within(&self, max_tokens: usize) -> bool {
        let is_whole = |ImageSpan { positions, grid, .. }: &ImageSpan| {
            let cells = grid.map(|sides| sides.into_iter().fold(1, usize::saturating_mul));
            !positions.is_empty()
                && positions.end <= max_tokens
                && cells.is_none_or(|cells| cells == positions.len())
        };
        self.position.saturating_add(self.length).max(self.expected_len) <= max_tokens
            && !self.wanted.is_empty()
            && self.wanted.end <= self.length
            && self.images.iter().all(is_whole)
            && self.images.is_sorted_by(|a, b| a.positions.end <= b.positions.start)
    }
}

impl Step<'_> {
    pub(crate) fn segments(&self) -> Vec<Segment> {
        self.spans.iter().map(Segment::of).collect()
    }

    /// For each segment, what its images bring for early layers, `[K, L, D]`.
    pub(crate) fn extra_inputs(&self) -> impl Iterator<Item = Option<&Array>> {
        self.spans.iter().map(|span| span.extra_inputs.as_ref())
    }

    /// All state that the step may have written.
    pub(crate) fn state_arrays(&self) -> impl Iterator<Item = &Array> {
        let sequences = self.spans.iter().map(|span| &*span.sequence);
        let own = sequences.flat_map(|own| own.arrays());
        own.chain(self.slabs.values().flat_map(SlabPass::arrays))
    }
}

impl Cache {
    /// Starts the step that another host described.
    pub(crate) fn step_of(
        &mut self,
        segments: &[Segment],
        extra_inputs: Vec<Option<Array>>,
    ) -> Result<Step<'_>> {
        let mut inputs = Vec::new();
        let mut ids = HashSet::new();
        for (segment, extra_inputs) in segments.iter().zip(extra_inputs) {
            let &Segment { id, position, length, is_read, .. } = segment;
            if !ids.insert(id) {
                return Err(Error::input(format!("the pass names {id:?} twice")));
            }
            let sequence = self.sequence(id);
            if sequence.len != position {
                return Err(out_of_step(id, position));
            }
            sequence.expected_len = segment.expected_len;
            sequence.is_guessing = segment.is_guessing;
            sequence.content.images.clone_from(&segment.images);
            sequence.extra_inputs = extra_inputs;
            inputs.push((id, Input { length, wanted: segment.wanted.clone(), is_read }));
        }
        self.packed_step(inputs, None)
    }
}
