//! The sequences that wait to be written.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::owner::Owner;
use super::read::{Lookup, is_worth_reading};
use super::write::Save;
use crate::Digest;
use crate::cache::Content;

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
    is_closed: bool,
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

    /// Notes that the last one is written, and waits for the next. `None` once all is done.
    pub fn next(&self) -> Option<Save> {
        let mut state = self.lock();
        state.writing = None;
        self.changed.notify_all();
        let state = self.changed.wait_while(state, |own| own.waiting.is_empty() && !own.is_closed);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let (save, _) = state.waiting.pop_front()?;
        state.writing = Some((save.root, save.content.clone()));
        Some(save)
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
