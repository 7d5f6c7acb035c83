//! Places that a sequence can go back to although some of its layers forget.

use mlx_rs::Array;

use super::sequence::{Checkpoint, Sequence, State};
use crate::Result;

/// The first is usually the end of a system prompt, one starts the branch, and the others belong to
/// the latest turn.
const MAX_CHECKPOINTS: usize = 4;
/// How many tokens a window that is kept for later prompts can still take back.
pub(crate) const UNDO: i32 = 256;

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
        let layers = self.layers.iter().map(copy).collect::<Result<_>>()?;
        if self.checkpoints.len() == MAX_CHECKPOINTS {
            self.checkpoints.remove(if self.checkpoints[1].len == self.branch_len { 2 } else { 1 });
        }
        self.checkpoints.push(Checkpoint { len: self.len, layers });
        Ok(())
    }

    /// Whether a prompt that shares `len` tokens is a later turn, and not another branch.
    pub fn is_continued_by(&self, len: usize) -> bool {
        self.checkpoints.last().is_some_and(|last| last.len <= len)
    }

    pub fn checkpoint_arrays(&self) -> impl Iterator<Item = &Array> {
        self.checkpoints.iter().flat_map(|checkpoint| &checkpoint.layers).flat_map(State::arrays)
    }

    /// About how many arrays it holds once it is out of any slab.
    pub fn array_count(&self) -> usize {
        let layers = self.layers.iter().filter(|state| !matches!(state, State::Empty));
        layers.map(|state| state.arrays().count().max(2)).sum::<usize>()
            + self.checkpoint_arrays().count()
    }

    /// The memory of the checkpoints within the first `len` tokens.
    pub fn checkpoint_bytes(&self, len: usize) -> u64 {
        let kept = self.checkpoints.iter().filter(|checkpoint| checkpoint.len <= len);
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

    /// The most memory that the first `len` tokens take once they are kept for later prompts.
    pub fn kept_bytes(&self, len: usize) -> u64 {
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
        self.layers.iter().map(layer).sum::<u64>() + self.checkpoint_bytes(len) + tokens
    }

    fn checkpoint_for(&self, len: usize) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| {
            len <= checkpoint.len && checkpoint.layers.iter().all(|state| state.resumes_at(len))
        })
    }
}
