//! Where the scheduler wants each sequence's state.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::SequenceId;

/// Where a sequence keeps its histories.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) enum Place {
    /// In buffers of its own, for this many tokens.
    Own {
        capacity: usize,
    },
    Slab {
        class: usize,
    },
    /// In buffers with no room, since it has ended.
    Compact,
}

/// Where sequences should be. It names every one that is in a slab now.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Arrangement {
    pub places: BTreeMap<SequenceId, Place>,
    /// The number of slots, by length class.
    pub slots: BTreeMap<usize, usize>,
}
