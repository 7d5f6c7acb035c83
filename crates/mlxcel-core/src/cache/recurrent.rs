//! State of a fixed size, which sequences that decode together keep in one stack.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use mlx_rs::Array;

use crate::Result;
use crate::backend::ops::{join, narrow};

/// One sequence's rows of arrays that others may share.
#[derive(Clone)]
pub(crate) struct RecurrentState {
    pub(super) arrays: Vec<Array>,
    /// The number of tokens that the state has seen.
    pub(super) len: i32,
    pub(super) rows: Range<i32>,
    /// The same for all who share the arrays.
    pub(super) stack: u64,
    /// The layer's inputs for some tokens after those, each `[B, L, _]`. The sequence can resume
    /// after any of them, once the layer has read that far again.
    pub(super) replay: Vec<Array>,
    /// While guesses are unchecked: the state before them, with them to replay. A state for each
    /// guess would take far more memory.
    before_guesses: Option<Box<Self>>,
    /// The memory on other hosts, if it only stands in for that.
    pub(super) bytes_elsewhere: Option<u64>,
}

impl RecurrentState {
    /// Deals the rows of `arrays` out in equal parts, to sequences of these lengths.
    pub(super) fn deal(arrays: Vec<Array>, lens: &[i32]) -> Vec<Self> {
        static STACKS: AtomicU64 = AtomicU64::new(0);
        let stack = STACKS.fetch_add(1, Ordering::Relaxed);
        let each = arrays[0].dim(0) / lens.len() as i32;
        let part = |(place, &len): (i32, &i32)| Self {
            arrays: arrays.clone(),
            len,
            rows: place * each..(place + 1) * each,
            stack,
            replay: Vec::new(),
            before_guesses: None,
            bytes_elsewhere: None,
        };
        (0..).zip(lens).map(part).collect()
    }

    /// The rows of `states`, in that order. Nothing is copied while the members stay the same.
    pub(super) fn gather(states: &[&Self]) -> Result<Vec<Array>> {
        let follows = |a: &&Self, b: &&Self| a.stack == b.stack && a.rows.end == b.rows.start;
        let gather = |index: usize| {
            let rows = |run: &[&Self]| {
                narrow(&run[0].arrays[index], 0, run[0].rows.start..run[run.len() - 1].rows.end)
            };
            join(&states.chunk_by(follows).map(rows).collect::<Result<Vec<_>>>()?, 0)
        };
        (0..states[0].arrays.len()).map(gather).collect()
    }

    /// The same state, in arrays that keep no other sequence's alive.
    pub(super) fn alone(&self) -> Result<Self> {
        let copy =
            |arrays: &[Array]| arrays.iter().map(Array::contiguous).collect::<Result<Vec<_>, _>>();
        let state = Self::deal(copy(&Self::gather(&[self])?)?, &[self.len]).remove(0);
        Ok(Self { replay: copy(&self.replay)?, bytes_elsewhere: self.bytes_elsewhere, ..state })
    }

    /// The same `states`, in one stack that holds nothing else.
    pub(super) fn restacked(states: &[&Self]) -> Result<Vec<Self>> {
        let arrays =
            Self::gather(states)?.iter().map(Array::contiguous).collect::<Result<_, _>>()?;
        let dealt = Self::deal(arrays, &Vec::from_iter(states.iter().map(|state| state.len)));
        let moved = |(Self { arrays, rows, stack, .. }, old): (Self, &&Self)| Self {
            arrays,
            rows,
            stack,
            ..(*old).clone()
        };
        Ok(dealt.into_iter().zip(states).map(moved).collect())
    }

    pub(super) fn is_alone(&self) -> bool {
        self.arrays[0].dim(0) as usize == self.rows.len()
    }

    /// The memory of its stack that so many `members` do not use.
    pub(super) fn bytes_beyond(&self, members: usize) -> u64 {
        let unused = (self.arrays[0].dim(0) as usize).saturating_sub(members * self.rows.len());
        self.arrays
            .iter()
            .map(|array| (array.nbytes() / array.dim(0) as usize * unused) as u64)
            .sum()
    }

    pub(super) fn bytes(&self) -> u64 {
        let own = |array: &Array| array.nbytes() / array.dim(0) as usize * self.rows.len();
        let arrays = self.arrays.iter().map(own).chain(self.replay.iter().map(Array::nbytes));
        self.bytes_elsewhere.unwrap_or_else(|| arrays.sum::<usize>() as u64)
    }

    /// This state, which `earlier` reached by reading `inputs` that may be taken back.
    pub(super) fn after_guesses(self, mut earlier: Self, inputs: Vec<Array>) -> Result<Self> {
        let before = match earlier.before_guesses.take() {
            Some(before) => {
                let pairs = before.replay.iter().zip(inputs);
                let replay = pairs.map(|(old, new)| join(&[old.clone(), new], 1));
                Self { replay: replay.collect::<Result<_>>()?, ..*before }
            }
            None => Self { replay: inputs, ..earlier },
        };
        Ok(Self { before_guesses: Some(Box::new(before)), ..self })
    }

    pub(super) fn resumes_at(&self, len: i32) -> bool {
        let replayable = self.replay.first().map_or(0, |inputs| inputs.dim(1));
        (self.len..=self.len + replayable).contains(&len)
            || self.before_guesses.as_ref().is_some_and(|before| before.resumes_at(len))
    }

    /// Keeps only what resuming at `len` needs.
    pub(super) fn settle(&mut self, len: i32) {
        if let Some(before) = self.before_guesses.take().filter(|_| len < self.len) {
            *self = *before;
        }
    }
}
