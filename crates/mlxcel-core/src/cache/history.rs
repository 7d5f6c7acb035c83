//! Keys and values, or latents: one entry a token, written in place.
//!
//! A sliding window is the same buffer with its old end dropped whenever it fills. Entries stay in
//! order, so a decode step needs no mask and no rotation of the buffer.

use mlx_rs::{Array, ops};

use crate::Result;
use crate::ops::{join, narrow, overwrite};

/// Tokens of room that a buffer gains at once.
const GROWTH: i32 = 256;
const TIME: i32 = 2;

/// Which tokens a layer attends to.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum AttentionPattern {
    /// All up to the query's own.
    Causal,
    /// This many tokens, the query's own included.
    Window(i32),
    /// Those up to the query's own, within its chunk of this many.
    Chunk(i32),
    /// Later ones too.
    Bidirectional,
}

impl AttentionPattern {
    /// The first position that a query at `position` sees.
    pub(crate) fn first_visible(self, position: i32) -> i32 {
        match self {
            Self::Causal | Self::Bidirectional => 0,
            Self::Window(window) => (position + 1 - window).max(0),
            Self::Chunk(size) => position / size * size,
        }
    }

    pub(crate) fn limit(self) -> Option<i32> {
        match self {
            Self::Causal | Self::Bidirectional => None,
            Self::Window(tokens) | Self::Chunk(tokens) => Some(tokens),
        }
    }
}

#[derive(Clone)]
pub(crate) struct History {
    /// Each is `[B, H, capacity, D]`.
    buffers: Vec<Array>,
    /// The position of entry 0.
    start: i32,
    pattern: AttentionPattern,
}

impl History {
    pub fn new(pattern: AttentionPattern) -> Self {
        Self { buffers: Vec::new(), start: 0, pattern }
    }

    pub fn buffers(&self) -> &[Array] {
        &self.buffers
    }

    pub fn resumes_at(&self, position: i32) -> bool {
        self.start <= self.pattern.first_visible(position)
    }

    /// Writes `entries`, each `[B, H, L, D]`, from `position` on. The history can still rewind
    /// to `settled` afterwards. The sequence is known to reach `expected` tokens.
    pub fn write(
        &mut self,
        entries: &[Array],
        position: i32,
        settled: i32,
        expected: i32,
    ) -> Result<()> {
        let end = position + entries[0].dim(TIME);
        if self.buffers.first().is_some_and(|buffer| end - self.start <= buffer.dim(TIME)) {
            for (buffer, entry) in self.buffers.iter_mut().zip(entries) {
                *buffer = overwrite(buffer, TIME, position - self.start, entry)?;
            }
            return Ok(());
        }
        let start = self.pattern.first_visible(settled).max(self.start);
        // Growing copies the buffer, so a prompt that comes in chunks gets all its room at once.
        let rest_of_prompt = (expected - end).max(0);
        let room = self.pattern.limit().map_or(rest_of_prompt + GROWTH, |limit| limit.min(GROWTH));
        let regrown = entries.iter().enumerate().map(|(index, entry)| {
            let kept = self
                .buffers
                .get(index)
                .map(|old| narrow(old, TIME, start - self.start..position - self.start));
            let spare = ops::broadcast_to(
                ops::zeros_dtype(&[1], entry.dtype())?,
                &[entry.dim(0), entry.dim(1), room, entry.dim(3)],
            )?;
            join(
                &kept.transpose()?.into_iter().chain([entry.clone(), spare]).collect::<Vec<_>>(),
                TIME,
            )
        });
        (self.buffers, self.start) = (regrown.collect::<Result<_>>()?, start);
        Ok(())
    }

    /// The entries at `positions`, as views.
    pub fn read(&self, positions: std::ops::Range<i32>) -> Result<Vec<Array>> {
        self.buffers
            .iter()
            .map(|buffer| {
                narrow(buffer, TIME, positions.start - self.start..positions.end - self.start)
            })
            .collect()
    }
}
