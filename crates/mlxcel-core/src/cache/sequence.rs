//! The state of one sequence, and the earlier lengths that it can go back to.
//!
//! A full KV cache can rewind to any length. A sliding window and recurrent state cannot, so they
//! are also kept as snapshots, at lengths where a later prompt is likely to branch off.

use std::cmp::Reverse;

use mlx_rs::{Array, transforms};
use serde::{Deserialize, Serialize};

use super::content::Content;
use super::kv::KvCache;
use super::recurrent::RecurrentState;
use super::size::{MlxAttention, StateSize};
use super::slab::Slot;
use crate::Result;

/// Far beyond any context, and low enough that positions cannot overflow.
pub(crate) const MAX_LEN: usize = 1 << 30;
/// The tokens of room after a prompt, in a cache whose capacity no scheduler has planned.
const ROOM: usize = 256;
/// The most snapshots of a sequence, besides the pinned ones. The first usually lies where prompts
/// part, one starts the conversation's branch, and the others belong to the latest turn.
pub(crate) const MAX_SNAPSHOTS: usize = 4;
/// Enough pins for the end of the system text, and for the four marks that Anthropic's API allows.
const MAX_PINS: usize = 5;
/// The fewest shared tokens that are worth a snapshot, or a wait for another sequence's prefill.
pub(crate) const WORTH_SHARING: usize = 12;
/// How many tokens a sliding window in the prefix cache can still rewind.
pub(crate) const UNDO: i32 = 256;

/// Names one sequence in a [`Cache`](crate::Cache). `forward_last_logits` uses the default id.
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

#[derive(Clone, Default)]
pub(crate) struct Sequence {
    /// The number of tokens that the state covers.
    pub len: usize,
    /// What the state was computed from. Only the scheduler records the tokens.
    pub content: Content,
    /// The length of the whole prompt, of which a chunk holds only a part.
    pub expected_len: usize,
    /// The tokens to allocate for, if the scheduler has planned that.
    pub capacity: usize,
    /// Whether the keys were rotated with LongRoPE's long table.
    pub long_rope: bool,
    /// Where the first prompt of this branch of a conversation ended. The snapshot there is kept,
    /// since many templates rewrite all that follows a question when the next question comes.
    pub branch_len: usize,
    /// Where the latest prompt asked for snapshots. These are kept too.
    pub pins: Vec<usize>,
    /// Set while a slab holds the keys and values.
    pub slot: Option<Slot>,
    /// The size of axis 0 of every array: 1, unless a caller passes several rows of ids.
    pub batch_size: i32,
    pub layers: Vec<State>,
    /// The earliest first.
    pub(super) snapshots: Vec<StateSnapshot>,
}

/// The sliding windows and recurrent states after `len` tokens. Every other layer is `Empty` here.
#[derive(Clone)]
pub(super) struct StateSnapshot {
    pub len: usize,
    pub layers: Vec<State>,
}

/// One layer's state for one sequence.
#[derive(Clone, Default)]
pub(crate) enum State {
    #[default]
    Empty,
    Kv(KvCache),
    Recurrent(RecurrentState),
}

impl State {
    pub(super) fn arrays(&self) -> impl Iterator<Item = &Array> {
        let (arrays, replay): (&[Array], &[Array]) = match self {
            Self::Empty => (&[], &[]),
            Self::Kv(kv) => (&kv.buffers, &[]),
            Self::Recurrent(recurrent) => (&recurrent.arrays, &recurrent.replay),
        };
        arrays.iter().chain(replay)
    }

    fn bytes(&self) -> u64 {
        match self {
            Self::Empty => 0,
            Self::Kv(kv) => kv.bytes(),
            Self::Recurrent(recurrent) => recurrent.bytes(),
        }
    }

    pub(super) fn resumes_at(&self, len: usize) -> bool {
        match self {
            Self::Empty => true,
            Self::Kv(kv) => kv.resumes_at(len as i32),
            Self::Recurrent(recurrent) => recurrent.resumes_at(len as i32),
        }
    }
}

/// Chooses the ascending `points` that are worth a snapshot. If there are too many, the first ones
/// and the last are kept.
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
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.layers.iter().flat_map(State::arrays)
    }

    /// The memory outside any slab, without the snapshots.
    pub fn bytes(&self) -> u64 {
        self.layers.iter().map(State::bytes).sum()
    }

    pub fn state(&mut self, layer: usize) -> &mut State {
        if self.layers.len() <= layer {
            self.layers.resize_with(layer + 1, State::default);
        }
        &mut self.layers[layer]
    }

    /// The size of each layer's state, as this sequence shows it.
    pub fn state_sizes(&self, uses_slabs: bool) -> Vec<StateSize> {
        let size = |state: &State| match state {
            State::Empty => None,
            State::Kv(kv) => Some(StateSize {
                bytes_per_token: kv.bytes_per_token,
                pattern: kv.pattern,
                mlx_attention: uses_slabs.then(MlxAttention::default),
                ..StateSize::default()
            }),
            State::Recurrent(_) => {
                Some(StateSize { fixed_bytes: state.bytes(), ..StateSize::default() })
            }
        };
        self.layers.iter().filter_map(size).collect()
    }

    /// The tokens to make room for, when a pass that starts at `position` finds too little.
    pub fn next_capacity(&self, position: usize) -> i32 {
        let capacity = if self.capacity >= self.len {
            self.capacity
        } else if position == 0 || self.len <= self.expected_len {
            // Growing copies the buffer, so a prompt that comes in chunks gets all its room at once.
            self.expected_len.clamp(self.len, MAX_LEN) + ROOM
        } else {
            (self.len + ROOM).next_power_of_two()
        };
        capacity.min(i32::MAX as usize) as i32
    }

    fn can_rewind(&self, len: usize) -> bool {
        len == 0 || (len <= self.len && self.layers.iter().all(|state| state.resumes_at(len)))
    }

    /// Goes back to `len` tokens without a snapshot, and says whether that was possible.
    pub(super) fn rewind(&mut self, len: usize) -> bool {
        if len == 0 {
            *self = Self::default();
        } else if self.can_rewind(len) {
            self.len = len;
            self.content.truncate(len);
            self.snapshots.retain(|snapshot| snapshot.len <= len);
            for state in &mut self.layers {
                if let State::Recurrent(recurrent) = state {
                    recurrent.settle(len as i32);
                }
            }
        }
        self.len == len
    }

    /// The most tokens, up to `len`, that the sequence can go back to with its snapshots.
    pub fn restorable_len(&self, len: usize) -> usize {
        if self.can_rewind(len) || self.snapshot_for(len).is_some() {
            return len;
        }
        self.snapshots.iter().map(|snapshot| snapshot.len).rfind(|&at| at < len).unwrap_or(0)
    }

    /// Goes back to a length that [`Self::restorable_len`] gave.
    pub(super) fn restore(&mut self, len: usize) {
        if let Some(snapshot) = self.snapshot_for(len).cloned() {
            for (state, kept) in self.layers.iter_mut().zip(snapshot.layers) {
                if !state.resumes_at(len) {
                    *state = kept;
                }
            }
        }
        self.rewind(len);
    }

    /// Takes a snapshot at the current length. The sequence must not be in a slab.
    pub(super) fn add_snapshot(&mut self) -> Result<()> {
        let copy = |state: &State| -> Result<State> {
            Ok(match state {
                State::Kv(kv) if kv.pattern.limit().is_some() => {
                    let kept = kv.needed(self.len as i32, UNDO);
                    State::Kv(kv.with_copy_of(kv.entries(kept.clone())?, kept, 0)?)
                }
                State::Recurrent(recurrent) => State::Recurrent(recurrent.alone()?),
                _ => State::Empty,
            })
        };
        if self.snapshots.last().is_some_and(|last| last.len == self.len) {
            return Ok(());
        }
        let layers: Vec<State> = self.layers.iter().map(copy).collect::<Result<_>>()?;
        // A lazy copy would keep its source alive through the next pass, which replaces that source.
        transforms::eval(layers.iter().flat_map(State::arrays))?;
        self.snapshots.push(StateSnapshot { len: self.len, layers });
        Ok(())
    }

    pub fn snapshot_lens(&self) -> impl Iterator<Item = usize> {
        self.snapshots.iter().map(|snapshot| snapshot.len)
    }

    /// The lengths of up to `count` snapshots within `len` tokens, the most useful first.
    pub(super) fn best_snapshots(&self, len: usize, count: usize) -> Vec<usize> {
        let mut lens = Vec::from_iter(self.snapshot_lens().filter(|&at| at <= len));
        let last = lens.last().copied().unwrap_or(0);
        let is_pinned = |at: &usize| self.pins.contains(at);
        let first = lens.iter().copied().find(|at| !is_pinned(at));
        let most = MAX_SNAPSHOTS + lens.iter().filter(|at| is_pinned(at)).count();
        let since_pin = |at: usize| at - self.pins.iter().rfind(|&&pin| pin < at).unwrap_or(&0);
        lens.sort_by_key(|&at| match at {
            _ if at == last => (0, Reverse(0)),
            _ if is_pinned(&at) && at + WORTH_SHARING <= last => (1, Reverse(since_pin(at))),
            // Agents move a pin to the end of each turn, where the last snapshot serves as well.
            _ if at == self.branch_len || is_pinned(&at) => (2, Reverse(0)),
            _ if Some(at) == first => (3, Reverse(0)),
            _ => (4, Reverse(at)),
        });
        lens.truncate(count.min(most));
        lens
    }

    fn snapshot_for(&self, len: usize) -> Option<&StateSnapshot> {
        self.snapshots.iter().find(|snapshot| {
            len <= snapshot.len && snapshot.layers.iter().all(|state| state.resumes_at(len))
        })
    }

    /// Whether a prompt that shares `len` tokens is a later turn, and not another branch.
    pub fn is_continued_by(&self, len: usize) -> bool {
        self.snapshots.last().is_some_and(|last| last.len.max(self.branch_len) <= len)
    }

    /// The memory of the [best](Self::best_snapshots) snapshots.
    pub(super) fn snapshot_bytes(&self, len: usize, count: usize) -> u64 {
        let lens = self.best_snapshots(len, count);
        let kept = self.snapshots.iter().filter(|snapshot| lens.contains(&snapshot.len));
        kept.flat_map(|snapshot| &snapshot.layers).map(State::bytes).sum()
    }

    /// The most memory that the first `len` tokens take in the prefix cache, with up to `snapshots`
    /// snapshots.
    pub fn compact_bytes(&self, len: usize, snapshots: usize) -> u64 {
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

    /// About how many arrays the sequence holds once it is out of any slab.
    pub fn array_count(&self) -> usize {
        let layers = self.layers.iter().filter(|state| !matches!(state, State::Empty));
        let in_snapshots = self.snapshots.iter().flat_map(|snapshot| &snapshot.layers);
        layers.map(|state| state.arrays().count().max(2)).sum::<usize>()
            + in_snapshots.flat_map(State::arrays).count()
    }

    /// The first recurrent state, if it shares its arrays with other sequences. All the layers of a
    /// sequence are stacked alike.
    pub(super) fn stacked_state(&self) -> Option<&RecurrentState> {
        self.recurrent_states().next().filter(|state| !state.is_alone())
    }

    pub(super) fn recurrent_states(&self) -> impl Iterator<Item = &RecurrentState> {
        self.layers.iter().filter_map(|state| match state {
            State::Recurrent(recurrent) => Some(recurrent),
            _ => None,
        })
    }
}
