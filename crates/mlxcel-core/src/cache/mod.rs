//! What a model remembers of the sequences that it has read.

mod history;
mod prefix;
mod step;

use std::collections::HashMap;
use std::ops::Range;

pub use history::AttentionPattern;
pub(crate) use history::History;
use mlx_rs::Array;
pub(crate) use prefix::{Mark, Match};
pub(crate) use step::Segment;
pub use step::Step;

use crate::{Error, Result};

/// Names one sequence in a [`Cache`]. The default is the one that `forward_last_logits` uses.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct SequenceId(u64);

impl SequenceId {
    /// The id with this number. The default id has number 0.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }
}

/// The state of any number of sequences of one model. A sequence starts when its id is first used.
#[derive(Default)]
pub struct Cache {
    sequences: HashMap<SequenceId, Sequence>,
}

#[derive(Clone, Default)]
pub(crate) struct Sequence {
    /// Tokens read so far.
    pub len: usize,
    /// What they were, as far as the generate loop has recorded it, for later prompts to reuse.
    pub marks: Vec<Mark>,
    /// Runs of tokens that see each other both ways. A forward pass never splits one.
    pub both_ways: Vec<Range<usize>>,
    /// How many tokens a window must always be able to take back.
    pub tentative: usize,
    /// The length of the whole prompt, which one chunk of it cannot know.
    pub expected_len: usize,
    /// Whether the keys were rotated with LongRoPE's long table.
    pub long_rope: bool,
    batch: i32,
    layers: Vec<State>,
}

/// One layer's memory of one sequence.
#[derive(Clone, Default)]
pub(crate) enum State {
    #[default]
    Empty,
    History(History),
    /// The last inputs of a convolution, and the state of a scan.
    Recurrent([Array; 2]),
}

impl Cache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many tokens of `id` the model has read.
    pub fn len(&self, id: SequenceId) -> usize {
        self.sequences.get(&id).map_or(0, |sequence| sequence.len)
    }

    /// Forgets a sequence and frees its memory.
    pub fn remove(&mut self, id: SequenceId) {
        self.sequences.remove(&id);
    }

    /// Forgets all but the first `len` tokens of a sequence. Returns `false` and changes nothing if
    /// that is impossible: recurrent state cannot rewind, nor can a window that has moved on.
    #[must_use]
    pub fn rewind(&mut self, id: SequenceId, len: usize) -> bool {
        self.sequence(id).rewind(len)
    }

    /// Announces the length of a prompt that will arrive in pieces, so that its memory is allocated
    /// once. Phi-3's LongRoPE needs it to rotate the first piece as it will the last.
    pub fn expect_len(&mut self, id: SequenceId, len: usize) {
        self.sequence(id).expected_len = len;
    }

    /// Starts a forward pass over `embeddings`, `[B, L, D]`, of which the rows in `wanted` will be
    /// read. The sequence advances by `L`.
    pub fn step(
        &mut self,
        id: SequenceId,
        embeddings: &Array,
        wanted: Range<usize>,
    ) -> Result<Step<'_>> {
        let &[batch, length, _] = embeddings.shape() else {
            return Err(Error::input(format!(
                "embeddings must be [batch, length, width], not {:?}",
                embeddings.shape()
            )));
        };
        let mut step = Step::default();
        step.push(self.sequence(id), batch, length, wanted)?;
        Ok(step)
    }

    /// The arrays that hold a sequence.
    #[doc(hidden)]
    pub fn arrays(&self, id: SequenceId) -> impl Iterator<Item = &Array> {
        self.sequences.get(&id).into_iter().flat_map(Sequence::arrays)
    }

    pub(crate) fn sequence(&mut self, id: SequenceId) -> &mut Sequence {
        self.sequences.entry(id).or_default()
    }

    pub(crate) fn get(&self, id: SequenceId) -> Option<&Sequence> {
        self.sequences.get(&id)
    }

    /// The two share their arrays until one of them writes.
    pub(crate) fn copy(&mut self, from: SequenceId, to: SequenceId) {
        *self.sequence(to) = self.sequence(from).clone();
    }

    /// Starts a forward pass over one token of each of `ids`, in that order.
    pub(crate) fn packed_step(&mut self, ids: &[SequenceId]) -> Result<Step<'_>> {
        let mut sequences: Vec<_> = (self.sequences.iter_mut())
            .filter_map(|(id, sequence)| Some((ids.iter().position(|own| own == id)?, sequence)))
            .collect();
        sequences.sort_by_key(|(place, _)| *place);
        let mut step = Step::default();
        for (_, sequence) in sequences {
            step.push(sequence, 1, 1, 0..1)?;
        }
        Ok(step)
    }
}

impl Sequence {
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.layers.iter().flat_map(|state| match state {
            State::Empty => &[],
            State::History(history) => history.buffers(),
            State::Recurrent(arrays) => arrays,
        })
    }

    pub fn bytes(&self) -> u64 {
        (self.arrays().map(Array::nbytes).sum::<usize>() + size_of_val(&self.marks[..])) as u64
    }

    pub fn can_rewind(&self, len: usize) -> bool {
        let resumes = |state: &State| match state {
            State::Empty => true,
            State::History(history) => history.resumes_at(len as i32),
            State::Recurrent(_) => len == self.len,
        };
        len == 0 || (len <= self.len && self.layers.iter().all(resumes))
    }

    pub fn rewind(&mut self, len: usize) -> bool {
        if len == 0 {
            *self = Self::default();
        } else if self.can_rewind(len) {
            self.len = len;
            self.marks.truncate(len);
            self.both_ways.retain(|run| run.end <= len);
        }
        self.len == len
    }
}
