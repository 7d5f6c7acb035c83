//! A record of the scheduler's edits to a cache, which other hosts replay on theirs.

use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::{Arrangement, SequenceId};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum Edit {
    Remove(SequenceId),
    Rewind { id: SequenceId, len: usize },
    Restore { id: SequenceId, len: usize },
    Copy { from: SequenceId, to: SequenceId },
    Fork { from: SequenceId, to: SequenceId, len: usize },
    AddSnapshot(SequenceId),
    KeepSnapshots { id: SequenceId, lens: Vec<usize> },
    Arrange(Arrangement),
}

/// The edits that are not yet sent.
#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<Vec<Edit>>>);

impl Journal {
    pub fn push(&self, edit: Edit) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(edit);
    }

    pub fn take(&self) -> Vec<Edit> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
