//! The one input of a forward pass.

use std::collections::HashSet;
use std::ops::Range;
use std::rc::Rc;

use mlx_rs::Array;
use serde::{Deserialize, Serialize};

use super::CrossKv;
use crate::backend::Positions;
use crate::cache::{Cache, Content, ImageSpan, MAX_LEN, Sequence, SequenceId};
use crate::lora::{LoraRows, LoraRun};
use crate::{Digest, Error, Result, Shortlist};

/// Everything that one forward pass computes, decided before the pass begins.
///
/// The tokens of all its sequences are packed along one axis, with no padding. Each token is a row.
#[derive(Clone)]
pub struct Batch {
    /// The sequences, in the order of their rows. Those in a slab come in the order of their slots.
    pub(crate) segments: Vec<Segment>,
    /// `[B, L]`. A later host has none once only the wanted rows are left.
    pub(crate) ids: Option<Array>,
    pub(crate) image_features: Vec<ImageFeatures>,
    /// For an encoder-decoder model, what each segment's cross-attention reads. Otherwise empty.
    pub(crate) cross_kvs: Vec<Rc<CrossKv>>,
    /// The adapter of each row.
    pub(crate) lora: LoraRows,
    /// Whether the caller also wants the hidden states that go into the head.
    pub(crate) returns_hidden_states: bool,
    /// Whether the caller also wants the queries of each cross-attention layer.
    pub(crate) returns_cross_queries: bool,
    /// The most rows in one call of the head, which bounds the memory of the logits.
    pub(crate) rows_per_head_call: Option<usize>,
    /// For a drafter's pass: the tokens whose logits are needed, if not all are.
    pub(crate) shortlist: Option<Shortlist>,
    /// The positions of all rows, and those of the wanted rows.
    pub(super) positions: [RowPositions; 2],
}

/// One sequence's rows of a batch. It holds only plain numbers, so it can go to another host.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Segment {
    pub id: SequenceId,
    /// The position of the first row, which is the number of tokens in the cache.
    pub position: usize,
    pub length: usize,
    /// The rows whose hidden states the layers must yield, counted within the segment.
    pub wanted: Range<usize>,
    /// False for a prefill chunk that is not the last: no logits are needed.
    pub needs_logits: bool,
    /// How many of the sequence's last tokens, after this pass, are draft tokens that may be rejected.
    pub draft_tokens: usize,
    /// The length of the whole prompt, of which this may be one chunk.
    pub expected_len: usize,
    pub adapter: Option<Digest>,
    /// All the images of the sequence, since an earlier one can shift the positions of these rows.
    pub images: Vec<ImageSpan>,
}

/// What an image encoder made for a run of rows.
#[derive(Clone)]
pub(crate) struct ImageFeatures {
    pub first_row: usize,
    /// `[1 + K, rows, D]`: the embeddings, and then `K` sets of features for the early layers.
    pub features: Array,
}

#[derive(Clone)]
pub(crate) struct RowPositions {
    /// Each row's index within its own sequence.
    pub in_sequence: Positions,
    /// Each row's time, row and column, for a model whose images lie on a grid. There is one axis if
    /// the three agree, and none if no image has a grid.
    pub on_grid: Vec<Positions>,
}

impl Batch {
    /// `ids`, `[B, L]`, as the next tokens of one sequence in `cache`, with logits for the `wanted`
    /// rows. The `adapter` must be the one that the sequence's earlier tokens had.
    pub fn single(
        cache: &Cache,
        id: SequenceId,
        ids: &Array,
        wanted: Range<usize>,
        adapter: Option<Digest>,
    ) -> Result<Self> {
        let &[_, length] = ids.shape() else {
            let shape = ids.shape();
            return Err(Error::input(format!("ids must be [batch, length], not {shape:?}")));
        };
        let mut segment = Segment::new(id, cache.len(id), length as usize);
        if let Some(sequence) = cache.get(id) {
            segment.expected_len = sequence.expected_len;
            segment.images.clone_from(&sequence.content.images);
        }
        Self::new(vec![Segment { wanted, adapter, ..segment }], Some(ids.clone()))
    }

    /// Has the one sequence of this batch decode an encoder's output.
    pub fn attending_to(self, cross_kv: &Rc<CrossKv>) -> Self {
        Self { cross_kvs: vec![cross_kv.clone()], ..self }
    }

    /// Asks for [`Output::cross_queries`](crate::Output::cross_queries).
    pub fn with_cross_queries(self) -> Self {
        Self { returns_cross_queries: true, ..self }
    }

    pub(crate) fn new(segments: Vec<Segment>, ids: Option<Array>) -> Result<Self> {
        let mut seen = HashSet::new();
        for segment in &segments {
            segment.check()?;
            if !seen.insert(segment.id) {
                return Err(Error::input(format!("the pass names {:?} twice", segment.id)));
            }
        }
        Ok(Self {
            lora: LoraRows::new(segments.iter().map(|segment| LoraRun {
                adapter: segment.adapter,
                rows: segment.length,
                wanted: segment.wanted.len(),
            })),
            positions: [Segment::positions, Segment::wanted_positions]
                .map(|positions| RowPositions::new(&segments, positions)),
            segments,
            ids,
            image_features: Vec::new(),
            returns_hidden_states: false,
            cross_kvs: Vec::new(),
            returns_cross_queries: false,
            rows_per_head_call: None,
            shortlist: None,
        })
    }

    /// The size of axis 0. It is 1, unless one sequence has several rows of ids side by side.
    pub(crate) fn size(&self) -> i32 {
        self.ids.as_ref().map_or(1, |ids| ids.dim(0))
    }

    pub(crate) fn ids(&self) -> Result<&Array> {
        self.ids.as_ref().ok_or_else(|| Error::input("this pass came without its token ids"))
    }

    /// Refuses a batch that does not go on from the state in `cache`.
    pub(crate) fn check_continues(&self, cache: &Cache) -> Result<()> {
        for &Segment { id, position, adapter, .. } in &self.segments {
            let (len, size) = (cache.len(id), self.size());
            let complaint = match cache.get(id).filter(|_| len > 0) {
                _ if len != position => {
                    format!("the pass goes on from token {position} of {id:?}, which has {len}")
                }
                Some(&Sequence { batch_size, .. }) if batch_size != size => {
                    format!("the cached sequence has {batch_size} rows, but the input has {size}")
                }
                Some(sequence) if sequence.content.adapter != adapter => {
                    "the cached sequence was computed with another adapter".into()
                }
                _ => continue,
            };
            return Err(Error::input(complaint));
        }
        Ok(())
    }

    /// For each wanted row, whether it goes through the head.
    pub(crate) fn needs_logits(segments: &[Segment]) -> impl Iterator<Item = bool> {
        segments.iter().flat_map(|segment| segment.wanted.clone().map(|_| segment.needs_logits))
    }

    /// The indices, among the wanted rows, of those that go through the head.
    pub(crate) fn rows_with_logits(segments: &[Segment]) -> Vec<i32> {
        let rows = (0..).zip(Self::needs_logits(segments));
        rows.filter_map(|(row, needs_logits)| needs_logits.then_some(row)).collect()
    }
}

impl Segment {
    /// `length` tokens of plain text from `position` on, with logits for the last.
    pub fn new(id: SequenceId, position: usize, length: usize) -> Self {
        let wanted = length.saturating_sub(1)..length;
        Self { id, position, length, wanted, needs_logits: true, ..Self::default() }
    }

    /// Like [`Self::new`], for a sequence with the adapter and the images of `content`.
    pub fn of(content: &Content, id: SequenceId, position: usize, length: usize) -> Self {
        Self {
            expected_len: content.tokens.len(),
            adapter: content.adapter,
            images: content.images.clone(),
            ..Self::new(id, position, length)
        }
    }

    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.length
    }

    pub fn wanted_positions(&self) -> Range<usize> {
        self.position + self.wanted.start..self.position + self.wanted.end
    }

    /// Records in the cache what this segment's state depends on, besides its tokens.
    pub fn identify(&self, sequence: &mut Sequence) {
        sequence.expected_len = self.expected_len;
        sequence.content.adapter = self.adapter;
        sequence.content.images.clone_from(&self.images);
    }

    fn check(&self) -> Result<()> {
        let Self { position, length, wanted, .. } = self;
        let complaint = if wanted.is_empty() || wanted.end > *length {
            let position = wanted.start.max(wanted.end.saturating_sub(1));
            format!("position {position} is out of range for an input of {length} tokens")
        } else if position.saturating_add(*length) > MAX_LEN {
            format!("a sequence cannot exceed {MAX_LEN} tokens")
        } else {
            return Ok(());
        };
        Err(Error::input(complaint))
    }
}

impl RowPositions {
    /// The rows at the `positions` of each of `segments`.
    pub(super) fn new<P: Iterator<Item = usize>>(
        segments: &[Segment],
        positions: impl Fn(&Segment) -> P,
    ) -> Self {
        let indices = segments.iter().flat_map(&positions).map(|index| index as i32);
        let in_sequence = Positions::new(indices.collect());
        let mut images = segments.iter().flat_map(|segment| &segment.images);
        if images.all(|image| image.grid.is_none()) {
            return Self { in_sequence, on_grid: Vec::new() };
        }
        let mut rows = Vec::new();
        for segment in segments {
            rows.extend(positions(segment).map(|index| grid_position(&segment.images, index)));
        }
        let axes = if rows.iter().all(|row| *row == [row[0]; 3]) { 1 } else { 3 };
        let axis = |axis: usize| Positions::new(rows.iter().map(|row| row[axis] as i32).collect());
        Self { in_sequence, on_grid: (0..axes).map(axis).collect() }
    }
}

/// The time, row and column of token `index`. Text counts on from the largest position before it,
/// so an image shifts all that follows.
fn grid_position(images: &[ImageSpan], index: usize) -> [usize; 3] {
    // The index of the token after the last grid, and that token's position.
    let (mut end, mut next) = (0, 0);
    let mut origin = 0;
    for ImageSpan { positions, grid, time, .. } in images {
        let Some([frames, rows, columns]) = grid.filter(|_| positions.start <= index) else {
            continue;
        };
        if time.is_none() {
            origin = next + positions.start - end;
        }
        let time = time.unwrap_or(0);
        if positions.contains(&index) {
            let at = index - positions.start;
            let within = [time + at / (rows * columns), at / columns % rows, at % columns];
            return within.map(|offset| origin + offset);
        }
        (end, next) = (positions.end, origin + (time + frames).max(rows).max(columns));
    }
    [next + index - end; 3]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(positions: Range<usize>, grid: [usize; 3]) -> ImageSpan {
        ImageSpan { digest: [1; 32], positions, bidirectional: false, grid: Some(grid), time: None }
    }

    #[test]
    fn later_frames_share_the_first_ones_origin_and_text_counts_on_from_their_time() {
        let later = ImageSpan { time: Some(9), ..image(4..6, [1, 1, 2]) };
        let images = [image(2..4, [1, 1, 2]), later];
        let positions = [3, 4, 5, 6].map(|index| grid_position(&images, index));
        assert_eq!(positions, [[2, 2, 3], [11, 2, 2], [11, 2, 3], [12; 3]]);
    }

    #[test]
    fn text_after_an_image_counts_on_from_its_longest_side() {
        let images = [image(2..8, [1, 2, 3])];
        let positions = [1, 2, 4, 5, 7, 8, 9].map(|index| grid_position(&images, index));
        assert_eq!(positions, [[1; 3], [2, 2, 2], [2, 2, 4], [2, 3, 2], [2, 3, 4], [5; 3], [6; 3]]);
    }

    #[test]
    fn each_sequence_of_a_batch_has_positions_of_its_own() {
        let on_grid = |position, length| {
            let images = vec![image(1..5, [1, 2, 2])];
            let seeing = Segment { images, ..Segment::new(SequenceId::new(1), position, length) };
            let batch = Batch::new(vec![seeing, Segment::new(SequenceId::new(2), 1, 1)], None);
            let [all, _] = batch.unwrap().positions;
            Vec::from_iter(all.on_grid.iter().map(|axis| axis.values.to_vec()))
        };
        let prefill = [[0, 1, 1, 1, 1, 3, 1], [0, 1, 1, 2, 2, 3, 1], [0, 1, 2, 1, 2, 3, 1]];
        assert_eq!(on_grid(0, 6), prefill);
        assert_eq!(on_grid(6, 1), [[4, 1]]);
    }
}
