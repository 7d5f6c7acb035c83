//! One host's part of a model that is split by layers.

use std::ops::Range;

/// The first host also has the embedding, the head and any image encoder.
#[derive(Clone, Debug, Eq, PartialEq)]
#[doc(hidden)]
pub struct PipelineStage {
    pub rank: usize,
    pub hosts: usize,
    /// It may be empty.
    pub layers: Range<usize>,
}

#[doc(hidden)]
impl PipelineStage {
    /// A model on one machine.
    pub const WHOLE: Self = Self { rank: 0, hosts: 1, layers: 0..usize::MAX };

    pub fn is_first(&self) -> bool {
        self.rank == 0
    }

    pub fn is_last(&self) -> bool {
        self.rank + 1 == self.hosts
    }
}
