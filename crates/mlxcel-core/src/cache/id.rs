//! The name of a sequence.

use serde::{Deserialize, Serialize};

/// Names one sequence in a [`Cache`](crate::Cache). The default is the one that `forward_last_logits` uses.
#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize,
)]
pub struct SequenceId(u64);

impl SequenceId {
    /// The id with this number. The default id has number 0.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }
}
