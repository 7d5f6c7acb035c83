//! The sequences that wait to be written.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::read::{Lookup, is_worth_reading};
use super::root::Owner;
use super::write::Save;
use crate::cache::Content;
use crate::{Digest, SequenceId};

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Each sequence with its bytes, oldest first.
    waiting: VecDeque<(Save, u64)>,
    /// The root and the content of the sequence that is being written.
    writing: Option<(Digest, Content)>,
    /// The id and the bytes of the sequence that is being written.
    writing_bytes: Option<(SequenceId, u64)>,
    is_closed: bool,
}

impl State {
    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && !self.is_closed
    }
}

impl Queue {
    /// Never waits for the disk. If more than `budget` bytes are queued, the oldest sequences are
    /// dropped.
    pub fn push(&self, save: Save, budget: u64) {
        let bytes = save.state.bytes();
        let mut state = self.lock();
        let mut total = bytes + state.waiting.iter().map(|(_, bytes)| bytes).sum::<u64>();
        while total > budget
            && let Some((_, dropped)) = state.waiting.pop_front()
        {
            total -= dropped;
        }
        state.waiting.push_back((save, bytes));
        self.changed.notify_all();
    }

    /// Marks the current write as done, and says whether the queue then stays empty for `time`.
    pub fn stays_empty(&self, time: Duration) -> bool {
        let mut state = self.lock();
        state.writing = None;
        state.writing_bytes = None;
        self.changed.notify_all();
        let waited = self.changed.wait_timeout_while(state, time, |state| state.is_idle());
        waited.unwrap_or_else(PoisonError::into_inner).0.waiting.is_empty()
    }

    /// Waits for the next sequence to write. `None` once the queue is closed and empty.
    pub fn next(&self) -> Option<Save> {
        let state = self.changed.wait_while(self.lock(), |state| state.is_idle());
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let (save, bytes) = state.waiting.pop_front()?;
        state.writing_bytes = Some((save.id, bytes));
        state.writing = Some((save.root, save.content.clone()));
        Some(save)
    }

    /// The memory that each sequence holds until it is written.
    pub fn unwritten(&self) -> Vec<(SequenceId, u64)> {
        let state = self.lock();
        state
            .waiting
            .iter()
            .map(|(save, bytes)| (save.id, *bytes))
            .chain(state.writing_bytes)
            .collect()
    }

    /// Waits until one pending write ends, for at most `timeout`.
    pub fn wait_for_a_write(&self, timeout: Duration) {
        let state = self.lock();
        if state.writing_bytes.is_some() || !state.waiting.is_empty() {
            drop(self.changed.wait_timeout(state, timeout));
        }
    }

    /// Waits until every queued sequence that could serve `lookup` has been written.
    pub fn wait_for(&self, lookup: &Lookup) {
        let is_behind = |state: &mut State| {
            let waiting = state.waiting.iter().map(|(save, _)| (&save.root, &save.content));
            let writing = state.writing.iter().map(|(root, content)| (root, content));
            writing.chain(waiting).any(|(root, content)| {
                let shared = content.shared_len(&lookup.content, lookup.limit);
                *root == lookup.root && is_worth_reading(shared, lookup.known)
            })
        };
        drop(self.changed.wait_while(self.lock(), is_behind));
    }

    /// Drops the queued sequences of `owner`.
    pub fn discard(&self, owner: &Owner) {
        self.lock().waiting.retain(|(save, _)| !owner.owns(&save.root));
        self.changed.notify_all();
    }

    /// Waits until no file of `owner` is being written.
    pub fn wait_for_writer(&self, owner: &Owner) {
        let is_writing =
            |state: &mut State| state.writing.as_ref().is_some_and(|(root, _)| owner.owns(root));
        drop(self.changed.wait_while(self.lock(), is_writing));
    }

    pub fn close(&self) {
        self.lock().is_closed = true;
        self.changed.notify_all();
    }

    pub fn is_closed(&self) -> bool {
        self.lock().is_closed
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
