//! The sequences that wait to be written.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::owner::Owner;
use super::read::{Lookup, is_worth_reading};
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
    /// The oldest first, each with its bytes.
    waiting: VecDeque<(Save, u64)>,
    writing: Option<(Digest, Content)>,
    /// Whose that is, and its bytes.
    in_hand: Option<(SequenceId, u64)>,
    is_closed: bool,
}

impl State {
    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && !self.is_closed
    }
}

impl Queue {
    /// Never waits for the disk. If that is more than `budget` bytes behind, the oldest are dropped.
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

    /// Notes that the last one is written, and says whether no other comes within `time`.
    pub fn stays_empty(&self, time: Duration) -> bool {
        let mut state = self.lock();
        state.writing = None;
        state.in_hand = None;
        self.changed.notify_all();
        let waited = self.changed.wait_timeout_while(state, time, |own| own.is_idle());
        waited.unwrap_or_else(PoisonError::into_inner).0.waiting.is_empty()
    }

    /// Waits for the next one to write. `None` once all is done.
    pub fn next(&self) -> Option<Save> {
        let state = self.changed.wait_while(self.lock(), |own| own.is_idle());
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let (save, bytes) = state.waiting.pop_front()?;
        state.in_hand = Some((save.id, bytes));
        state.writing = Some((save.root, save.content.clone()));
        Some(save)
    }

    /// The memory that each sequence holds until it is written.
    pub fn unwritten(&self) -> Vec<(SequenceId, u64)> {
        let state = self.lock();
        state.waiting.iter().map(|(save, bytes)| (save.id, *bytes)).chain(state.in_hand).collect()
    }

    /// Waits at most this long for the writer to finish one, if it has any.
    pub fn wait_for_a_write(&self, most: Duration) {
        let state = self.lock();
        if state.in_hand.is_some() || !state.waiting.is_empty() {
            drop(self.changed.wait_timeout(state, most));
        }
    }

    /// Waits until nothing is unwritten that would be of use to `lookup`.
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

    /// Drops what waits to be written for `owner`.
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
