//! Texts that lie end to end along one axis.

use std::ops::Range;

use crate::backend::Positions;

/// Where the texts of a pass lie, and which of their rows the pooling needs.
pub struct PackedTexts {
    pub(super) spans: Vec<Range<i32>>,
    /// For each text, the position of the one row that is needed. `None` if all rows are.
    pub(super) wanted: Option<Vec<i32>>,
}

impl PackedTexts {
    /// Packs texts of these `lengths`, of which there must be one and none may be 0. `wanted` has a
    /// position within each text, or is `None` for all rows.
    pub fn new(lengths: impl IntoIterator<Item = usize>, wanted: Option<Vec<i32>>) -> Self {
        let mut spans: Vec<Range<i32>> = Vec::new();
        for length in lengths {
            let start = spans.last().map_or(0, |last| last.end);
            spans.push(start..start + length as i32);
        }
        Self { spans, wanted }
    }

    /// The position of every row within its text.
    pub(super) fn positions(&self) -> Positions {
        Positions::new(self.spans.iter().flat_map(|span| 0..span.len() as i32).collect())
    }

    pub(super) fn wanted_rows(&self) -> Option<Vec<i32>> {
        let wanted = self.wanted.as_ref()?.iter().zip(&self.spans);
        Some(wanted.map(|(position, span)| span.start + position).collect())
    }
}
