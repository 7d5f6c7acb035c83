//! Places that a sequence can go back to although some of its layers forget.

use std::cmp::Reverse;

use mlx_rs::{Array, transforms};

use super::sequence::{Sequence, State, StateSnapshot};
use crate::Result;

/// Besides the pinned ones. The first is usually where prompts part, one starts the branch, and the
/// others belong to the latest turn.
pub(crate) const MAX_SNAPSHOTS: usize = 4;
/// The end of the system text, and the four marks that Anthropic's API allows.
const MAX_PINS: usize = 5;
/// Fewer shared tokens are not worth a snapshot, or waiting for another sequence to read them.
pub(crate) const WORTH_SHARING: usize = 12;
/// How many tokens a window that is kept for later prompts can still take back.
pub(crate) const UNDO: i32 = 256;

/// Those of the ascending `points` that are worth a snapshot: of too many, the first and the last.
pub(crate) fn pins(points: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut pins: Vec<usize> = Vec::new();
    for point in points {
        if point >= pins.last().unwrap_or(&0) + WORTH_SHARING {
            pins.truncate(MAX_PINS - 1);
            pins.push(point);
        }
    }
    pins
}

impl Sequence {
    /// Keeps the state at the current length. The sequence must not be in a slab.
    pub fn add_snapshot(&mut self) -> Result<()> {
        let copy = |state: &State| -> Result<State> {
            Ok(match state {
                State::Kv(kv) if kv.pattern.limit().is_some() => {
                    let kept = kv.needed(self.len as i32, UNDO);
                    State::Kv(kv.with_copy_of(kv.read(kept.clone())?, kept, 0)?)
                }
                State::Recurrent(recurrent) => State::Recurrent(recurrent.alone()?),
                _ => State::Empty,
            })
        };
        if self.snapshots.last().is_some_and(|last| last.len == self.len) {
            return Ok(());
        }
        let layers: Vec<State> = self.layers.iter().map(copy).collect::<Result<_>>()?;
        // Copies that waited for the next pass would keep all that it replaces alive.
        transforms::eval(layers.iter().flat_map(State::arrays))?;
        self.snapshots.push(StateSnapshot { len: self.len, layers });
        Ok(())
    }

    /// The lengths of up to `count` snapshots within `len` tokens, those most worth keeping first.
    pub fn best_snapshots(&self, len: usize, count: usize) -> Vec<usize> {
        let mut lens = Vec::from_iter(self.snapshot_lens().filter(|&at| at <= len));
        let last = lens.last().copied().unwrap_or(0);
        let is_pinned = |at: &usize| self.pins.contains(at);
        let first = lens.iter().copied().find(|at| !is_pinned(at));
        let most = MAX_SNAPSHOTS + lens.iter().filter(|at| is_pinned(at)).count();
        let since_pin = |at: usize| at - self.pins.iter().rfind(|&&pin| pin < at).unwrap_or(&0);
        lens.sort_by_key(|&at| match at {
            _ if at == last => (0, Reverse(0)),
            _ if is_pinned(&at) && at + WORTH_SHARING <= last => (1, Reverse(since_pin(at))),
            // Agents move a mark to the end of each turn, where the last one serves as well.
            _ if at == self.branch_len || is_pinned(&at) => (2, Reverse(0)),
            _ if Some(at) == first => (3, Reverse(0)),
            _ => (4, Reverse(at)),
        });
        lens.truncate(count.min(most));
        lens
    }

    pub fn snapshot_lens(&self) -> impl Iterator<Item = usize> {
        self.snapshots.iter().map(|snapshot| snapshot.len)
    }

    /// Whether a prompt that shares `len` tokens is a later turn, and not another branch.
    pub fn is_continued_by(&self, len: usize) -> bool {
        self.snapshots.last().is_some_and(|last| last.len.max(self.branch_len) <= len)
    }

    fn snapshot_arrays(&self) -> impl Iterator<Item = &Array> {
        self.snapshots.iter().flat_map(|snapshot| &snapshot.layers).flat_map(State::arrays)
    }

    /// About how many arrays it holds once it is out of any slab.
    pub fn array_count(&self) -> usize {
        let layers = self.layers.iter().filter(|state| !matches!(state, State::Empty));
        layers.map(|state| state.arrays().count().max(2)).sum::<usize>()
            + self.snapshot_arrays().count()
    }

    /// The memory of the [best](Self::best_snapshots) snapshots.
    pub fn snapshot_bytes(&self, len: usize, count: usize) -> u64 {
        let lens = self.best_snapshots(len, count);
        let kept = self.snapshots.iter().filter(|snapshot| lens.contains(&snapshot.len));
        kept.flat_map(|snapshot| &snapshot.layers).map(State::bytes).sum()
    }

    /// The most tokens, up to `len`, that the sequence can go back to.
    pub fn restorable_len(&self, len: usize) -> usize {
        if self.can_rewind(len) || self.snapshot_for(len).is_some() {
            return len;
        }
        self.snapshots.iter().map(|snapshot| snapshot.len).rfind(|&at| at < len).unwrap_or(0)
    }

    /// Goes back to a length that [`Self::restorable_len`] gave.
    pub fn restore(&mut self, len: usize) {
        if let Some(snapshot) = self.snapshot_for(len).cloned() {
            for (state, kept) in self.layers.iter_mut().zip(snapshot.layers) {
                if !state.resumes_at(len) {
                    *state = kept;
                }
            }
        }
        self.rewind(len);
    }

    /// The most memory that the first `len` tokens take once they are kept for later prompts, with
    /// up to `snapshots` snapshots.
    pub fn kept_bytes(&self, len: usize, snapshots: usize) -> u64 {
        let layer = |state: &State| match state {
            State::Kv(kv) if state.resumes_at(len) => {
                kv.bytes_per_token * kv.needed(len as i32, UNDO).len() as u64
            }
            State::Kv(kv) => {
                let most = kv.pattern.limit().map_or(len, |window| (window + UNDO) as usize);
                kv.bytes_per_token * len.min(most) as u64
            }
            _ => state.bytes(),
        };
        let tokens = (len * size_of::<u32>()) as u64;
        self.layers.iter().map(layer).sum::<u64>() + self.snapshot_bytes(len, snapshots) + tokens
    }

    fn snapshot_for(&self, len: usize) -> Option<&StateSnapshot> {
        self.snapshots.iter().find(|snapshot| {
            len <= snapshot.len && snapshot.layers.iter().all(|state| state.resumes_at(len))
        })
    }
}
