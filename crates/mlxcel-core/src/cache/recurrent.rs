//! Recurrent state, whose size is fixed. Sequences that decode together keep theirs in one stack.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use mlx_rs::Array;

use crate::Result;
use crate::backend::ops::{join, narrow};

/// One sequence's rows of a stack, which other sequences may share.
#[derive(Clone)]
pub(crate) struct RecurrentState {
    pub arrays: Vec<Array>,
    /// The number of tokens that the state has seen.
    pub len: i32,
    pub rows: Range<i32>,
    /// Names the stack. Sequences that share the arrays have the same number.
    pub stack: u64,
    /// The layer's inputs for some tokens beyond `len`, each `[B, L, _]`. The sequence can resume
    /// after any of these tokens, once the layer has run over them again.
    pub replay: Vec<Array>,
    /// While draft tokens are unverified: the state before them, with their inputs to replay. A state
    /// for each draft token would take far more memory.
    before_draft: Option<Box<Self>>,
    /// For a stand-in: the memory of the state on other hosts.
    pub bytes_elsewhere: Option<u64>,
}

impl RecurrentState {
    /// Divides the rows of `arrays` equally among sequences of these lengths. Nothing is copied.
    pub fn unstack(arrays: Vec<Array>, lens: &[i32]) -> Vec<Self> {
        static STACKS: AtomicU64 = AtomicU64::new(0);
        let stack = STACKS.fetch_add(1, Ordering::Relaxed);
        let each = arrays[0].dim(0) / lens.len() as i32;
        let part = |(place, &len): (i32, &i32)| Self {
            arrays: arrays.clone(),
            len,
            rows: place * each..(place + 1) * each,
            stack,
            replay: Vec::new(),
            before_draft: None,
            bytes_elsewhere: None,
        };
        (0..).zip(lens).map(part).collect()
    }

    /// The rows of `states`, in that order. Nothing is copied while the members stay the same.
    pub fn gather(states: &[&Self]) -> Result<Vec<Array>> {
        let follows = |a: &&Self, b: &&Self| a.stack == b.stack && a.rows.end == b.rows.start;
        let gather = |index: usize| {
            let rows = |run: &[&Self]| {
                narrow(&run[0].arrays[index], 0, run[0].rows.start..run[run.len() - 1].rows.end)
            };
            join(&states.chunk_by(follows).map(rows).collect::<Result<Vec<_>>>()?, 0)
        };
        (0..states[0].arrays.len()).map(gather).collect()
    }

    /// A copy of this state, in arrays that keep no other sequence's alive.
    pub fn alone(&self) -> Result<Self> {
        let copy =
            |arrays: &[Array]| arrays.iter().map(Array::contiguous).collect::<Result<Vec<_>, _>>();
        let state = Self::unstack(copy(&Self::gather(&[self])?)?, &[self.len]).remove(0);
        Ok(Self { replay: copy(&self.replay)?, bytes_elsewhere: self.bytes_elsewhere, ..state })
    }

    /// Copies of `states`, in one stack that holds nothing else.
    pub fn restacked(states: &[&Self]) -> Result<Vec<Self>> {
        let arrays =
            Self::gather(states)?.iter().map(Array::contiguous).collect::<Result<_, _>>()?;
        let parts = Self::unstack(arrays, &Vec::from_iter(states.iter().map(|state| state.len)));
        let moved = |(Self { arrays, rows, stack, .. }, old): (Self, &&Self)| Self {
            arrays,
            rows,
            stack,
            ..(*old).clone()
        };
        Ok(parts.into_iter().zip(states).map(moved).collect())
    }

    pub fn is_alone(&self) -> bool {
        self.arrays[0].dim(0) as usize == self.rows.len()
    }

    /// The memory that is unused if the stack has only so many `members` left.
    pub fn bytes_beyond(&self, members: usize) -> u64 {
        let unused = (self.arrays[0].dim(0) as usize).saturating_sub(members * self.rows.len());
        self.arrays
            .iter()
            .map(|array| (array.nbytes() / array.dim(0) as usize * unused) as u64)
            .sum()
    }

    pub fn bytes(&self) -> u64 {
        let share = |array: &Array| array.nbytes() / array.dim(0) as usize * self.rows.len();
        let arrays = self.arrays.iter().map(share).chain(self.replay.iter().map(Array::nbytes));
        self.bytes_elsewhere.unwrap_or_else(|| arrays.sum::<usize>() as u64)
    }

    /// Lets this state rewind to `earlier`, which reached it by running over the draft `inputs`.
    pub fn after_draft(self, mut earlier: Self, inputs: Vec<Array>) -> Result<Self> {
        let before = match earlier.before_draft.take() {
            Some(before) => {
                let pairs = before.replay.iter().zip(inputs);
                let replay = pairs.map(|(old, new)| join(&[old.clone(), new], 1));
                Self { replay: replay.collect::<Result<_>>()?, ..*before }
            }
            None => Self { replay: inputs, ..earlier },
        };
        Ok(Self { before_draft: Some(Box::new(before)), ..self })
    }

    pub fn resumes_at(&self, len: i32) -> bool {
        let replayable = self.replay.first().map_or(0, |inputs| inputs.dim(1));
        (self.len..=self.len + replayable).contains(&len)
            || self.before_draft.as_ref().is_some_and(|before| before.resumes_at(len))
    }

    /// Keeps only what resuming at `len` needs.
    pub fn settle(&mut self, len: i32) {
        if let Some(before) = self.before_draft.take().filter(|_| len < self.len) {
            *self = *before;
        }
    }
}
