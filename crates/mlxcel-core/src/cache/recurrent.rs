//! State of a fixed size, which sequences that decode together keep in one stack.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use mlx_rs::Array;

use crate::Result;
use crate::ops::{join, narrow};

/// One sequence's rows of arrays that others may share.
#[derive(Clone)]
pub(crate) struct Recurrent {
    pub(super) arrays: Vec<Array>,
    /// The number of tokens that the state has seen. It can resume nowhere else.
    pub(super) len: i32,
    rows: Range<i32>,
    /// The same for all who share the arrays.
    stack: u64,
}

impl Recurrent {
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
        let copies =
            Self::gather(&[self])?.iter().map(Array::contiguous).collect::<Result<_, _>>()?;
        Ok(Self::deal(copies, &[self.len]).remove(0))
    }

    pub(super) fn bytes(&self) -> u64 {
        let own = |array: &Array| array.nbytes() / array.dim(0) as usize * self.rows.len();
        self.arrays.iter().map(own).sum::<usize>() as u64
    }
}
