//! Texts that lie end to end along one axis.

use std::ops::Range;

use mlx_rs::Array;

use crate::backend::Positions;

/// Tokens that several texts begin with, which a causal encoder has read once.
pub struct SharedPrefix {
    pub(super) length: i32,
    /// Each block's keys and values.
    pub(super) layers: Vec<[Array; 2]>,
}

impl SharedPrefix {
    /// Every array that it holds.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.layers.iter().flatten()
    }
}

/// Where the texts of a pass lie, and which of their rows the pooling needs.
pub struct PackedTexts<'a> {
    pub(super) spans: Vec<Range<i32>>,
    /// For each text, the position of the one row that is needed. `None` if all rows are.
    pub(super) wanted: Option<Vec<i32>>,
    pub(super) prefix: Option<&'a SharedPrefix>,
}

impl<'a> PackedTexts<'a> {
    /// Packs texts of these `lengths`, of which there must be one and none may be 0. `wanted` has a
    /// position within each text, or is `None` for all rows.
    pub fn new(lengths: impl IntoIterator<Item = usize>, wanted: Option<Vec<i32>>) -> Self {
        let mut spans: Vec<Range<i32>> = Vec::new();
        for length in lengths {
            let start = spans.last().map_or(0, |last| last.end);
            spans.push(start..start + length as i32);
        }
        Self { spans, wanted, prefix: None }
    }

    /// Puts the same tokens before every text. They have no rows in the pass.
    pub fn after(self, prefix: Option<&'a SharedPrefix>) -> Self {
        Self { prefix, ..self }
    }

    pub(super) fn prefix_length(&self) -> i32 {
        self.prefix.map_or(0, |prefix| prefix.length)
    }

    /// The position of every row, counting the prefix.
    pub(super) fn positions(&self) -> Positions {
        let first = self.prefix_length();
        Positions::new(
            self.spans.iter().flat_map(|span| first..first + span.len() as i32).collect(),
        )
    }

    pub(super) fn wanted_positions(&self) -> Option<Positions> {
        let wanted = self.wanted.as_ref()?.iter();
        Some(Positions::new(wanted.map(|place| self.prefix_length() + place).collect()))
    }

    pub(super) fn wanted_rows(&self) -> Option<Vec<i32>> {
        let wanted = self.wanted.as_ref()?.iter().zip(&self.spans);
        Some(wanted.map(|(position, span)| span.start + position).collect())
    }
}
