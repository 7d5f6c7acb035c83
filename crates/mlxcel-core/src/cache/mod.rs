//! What a model remembers of the sequences that it has read.

mod history;
mod step;

use std::collections::HashMap;
use std::ops::Range;

pub(crate) use history::{History, Reach};
use mlx_rs::Array;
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
    /// As many of their ids as the generate loop has recorded, for the next prompt to reuse.
    pub tokens: Vec<u32>,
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

    /// Announces the length of a prompt that will arrive in pieces. Phi-3's LongRoPE needs it to
    /// rotate the first piece as it will the last.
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
        self.sequences.get(&id).into_iter().flat_map(|sequence| &sequence.layers).flat_map(
            |state| match state {
                State::Empty => &[],
                State::History(history) => history.buffers(),
                State::Recurrent(arrays) => arrays,
            },
        )
    }

    pub(crate) fn sequence(&mut self, id: SequenceId) -> &mut Sequence {
        self.sequences.entry(id).or_default()
    }
}

impl Sequence {
    pub fn rewind(&mut self, len: usize) -> bool {
        let resumes = |state: &State| match state {
            State::Empty => true,
            State::History(history) => history.resumes_at(len as i32),
            State::Recurrent(_) => len == self.len,
        };
        if len == 0 {
            *self = Self::default();
        } else if len <= self.len && self.layers.iter().all(resumes) {
            self.len = len;
            self.tokens.truncate(len);
        }
        self.len == len
    }
}
