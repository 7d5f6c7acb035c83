//! Places that a sequence can go back to although some of its layers forget.

use std::cmp::Reverse;

use mlx_rs::{Array, transforms};

use super::sequence::{Checkpoint, Sequence, State};
use crate::Result;

/// Besides the pinned ones. The first is usually where prompts part, one starts the branch, and the
/// others belong to the latest turn.
pub(crate) const MAX_CHECKPOINTS: usize = 4;
/// The end of the system text, and the four marks that Anthropic's API allows.
const MAX_PINS: usize = 5;
/// Fewer shared tokens are not worth a checkpoint, or waiting for another sequence to read them.
pub(crate) const WORTH_SHARING: usize = 12;
/// How many tokens a window that is kept for later prompts can still take back.
pub(crate) const UNDO: i32 = 256;

/// Those of the ascending `points` that are worth a checkpoint: of too many, the first and the last.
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
    pub fn add_checkpoint(&mut self) -> Result<()> {
        let copy = |state: &State| -> Result<State> {
            Ok(match state {
                State::History(history) if history.pattern.limit().is_some() => {
                    let kept = history.needed(self.len as i32, UNDO);
                    State::History(history.with_copy_of(history.read(kept.clone())?, kept, 0)?)
                }
                State::Recurrent(recurrent) => State::Recurrent(recurrent.alone()?),
                _ => State::Empty,
            })
        };
        if self.checkpoints.last().is_some_and(|last| last.len == self.len) {
            return Ok(());
        }
        let layers: Vec<State> = self.layers.iter().map(copy).collect::<Result<_>>()?;
        // Copies that waited for the next pass would keep all that it replaces alive.
        transforms::eval(layers.iter().flat_map(State::arrays))?;
        self.checkpoints.push(Checkpoint { len: self.len, layers });
        Ok(())
    }

    /// The lengths of up to `count` checkpoints within `len` tokens, those most worth keeping first.
    pub fn best_checkpoints(&self, len: usize, count: usize) -> Vec<usize> {
        let mut lens = Vec::from_iter(self.checkpoint_lens().filter(|&at| at <= len));
        let last = lens.last().copied().unwrap_or(0);
        let is_pinned = |at: &usize| self.pins.contains(at);
        let first = lens.iter().copied().find(|at| !is_pinned(at));
        let most = MAX_CHECKPOINTS + lens.iter().filter(|at| is_pinned(at)).count();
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

    pub fn checkpoint_lens(&self) -> impl Iterator<Item = usize> {
        self.checkpoints.iter().map(|checkpoint| checkpoint.len)
    }

    /// Whether a prompt that shares `len` tokens is a later turn, and not another branch.
    pub fn is_continued_by(&self, len: usize) -> bool {
        self.checkpoints.last().is_some_and(|last| last.len.max(self.branch_len) <= len)
    }

    fn checkpoint_arrays(&self) -> impl Iterator<Item = &Array> {
        self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.layers).flat_map(State::arrays)
    }

    /// About how many arrays it holds once it is out of any slab.
    pub fn array_count(&self) -> usize {
        let layers = self.layers.iter().filter(|state| !matches!(state, State::Empty));
        layers.map(|state| state.arrays().count().max(2)).sum::<usize>()
            + self.checkpoint_arrays().count()
    }

    /// The memory of the [best](Self::best_checkpoints) checkpoints.
    pub fn checkpoint_bytes(&self, len: usize, count: usize) -> u64 {
        let lens = self.best_checkpoints(len, count);
        let kept = self.checkpoints.iter().filter(|checkpoint| lens.contains(&checkpoint.len));
        kept.flat_map(|checkpoint| &checkpoint.layers).map(State::bytes).sum()
    }

    /// The most tokens, up to `len`, that the sequence can go back to.
    pub fn restorable_len(&self, len: usize) -> usize {
        if self.can_rewind(len) || self.checkpoint_for(len).is_some() {
            return len;
        }
        self.checkpoints.iter().map(|checkpoint| checkpoint.len).rfind(|&at| at < len).unwrap_or(0)
    }

    /// Goes back to a length that [`Self::restorable_len`] gave.
    pub fn restore(&mut self, len: usize) {
        if let Some(checkpoint) = self.checkpoint_for(len).cloned() {
            for (state, kept) in self.layers.iter_mut().zip(checkpoint.layers) {
                if !state.resumes_at(len) {
                    *state = kept;
                }
            }
        }
        self.rewind(len);
    }

    /// The most memory that the first `len` tokens take once they are kept for later prompts, with
    /// up to `checkpoints` checkpoints.
    pub fn kept_bytes(&self, len: usize, checkpoints: usize) -> u64 {
        let layer = |state: &State| match state {
            State::History(history) if state.resumes_at(len) => {
                history.bytes_per_token * history.needed(len as i32, UNDO).len() as u64
            }
            State::History(history) => {
                let most = history.pattern.limit().map_or(len, |window| (window + UNDO) as usize);
                history.bytes_per_token * len.min(most) as u64
            }
            _ => state.bytes(),
        };
        let tokens = (len * size_of::<u32>()) as u64;
        self.layers.iter().map(layer).sum::<u64>()
            + self.checkpoint_bytes(len, checkpoints)
            + tokens
    }

    fn checkpoint_for(&self, len: usize) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| {
            len <= checkpoint.len && checkpoint.layers.iter().all(|state| state.resumes_at(len))
        })
    }
}
