//! The sequences of one model, by id.

use std::collections::HashMap;
use std::ops::Range;

use mlx_rs::Array;

use super::sequence::Sequence;
use super::step::{Input, Step};
use crate::{Error, Result};

/// Names one sequence in a [`Cache`]. The default is the one that `forward_last_logits` uses.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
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
        let input = Input { length: length as usize, wanted };
        Step::new(vec![(self.sequence(id), input)], batch)
    }

    /// The same, with the `ids`, `[B, L]`, that some families read beside their embeddings.
    pub fn step_with_ids(
        &mut self,
        id: SequenceId,
        ids: &Array,
        embeddings: &Array,
        wanted: Range<usize>,
    ) -> Result<Step<'_>> {
        if embeddings.ndim() != 3 || embeddings.shape()[..2] != *ids.shape() {
            return Err(Error::input(format!(
                "embeddings of shape {:?} do not match ids of shape {:?}",
                embeddings.shape(),
                ids.shape()
            )));
        }
        let mut step = self.step(id, embeddings, wanted)?;
        step.token_ids = Some(ids.clone());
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
        let one_token = |(_, sequence)| (sequence, Input { length: 1, wanted: 0..1 });
        Step::new(sequences.into_iter().map(one_token).collect(), 1)
    }
}
