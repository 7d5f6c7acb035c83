//! Where the scheduler wants each sequence's state.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::SequenceId;

/// Where a sequence keeps its KV cache.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) enum Place {
    /// In buffers of its own, for this many tokens.
    Own { capacity: usize },
    /// In a slot of the slab for sequences of up to `class` tokens.
    Slab { class: usize },
    /// In buffers with no room to grow, since the sequence has finished.
    Compact,
}

/// Where sequences should be. Every sequence that is now in a slab must be named.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Arrangement {
    pub places: BTreeMap<SequenceId, Place>,
    /// The number of slots, by length class.
    pub slots: BTreeMap<usize, usize>,
}
