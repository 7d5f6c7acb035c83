//! One host's part of a model that is split by layers.

use std::ops::Range;

/// The layers that one host runs. The first host also has the embedding, the head and any image encoder.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct PipelineStage {
    /// The host's place in the ring, from 0.
    pub rank: usize,
    /// The number of hosts.
    pub hosts: usize,
    /// The indices of the host's layers. There may be none.
    pub layers: Range<usize>,
}

impl PipelineStage {
    /// A model on one machine.
    pub const WHOLE: Self = Self { rank: 0, hosts: 1, layers: 0..usize::MAX };

    /// Whether this host runs the scheduler.
    pub fn is_first(&self) -> bool {
        self.rank == 0
    }

    /// Whether this host applies the final norm.
    pub fn is_last(&self) -> bool {
        self.rank + 1 == self.hosts
    }
}
