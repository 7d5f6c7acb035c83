//! What a model remembers of one sequence.

use std::ops::Range;

use mlx_rs::Array;

use super::content::Content;
use super::kv::KvCache;
use super::recurrent::RecurrentState;
use super::slab::Slot;
use crate::layout::{MlxAttention, StateSize};

/// Far beyond any context, and low enough that positions cannot overflow.
pub(crate) const MAX_LEN: usize = 1 << 30;
/// The room after a prompt, where nobody has planned a capacity.
const ROOM: usize = 256;

#[derive(Clone, Default)]
pub(crate) struct Sequence {
    /// Tokens read so far.
    pub len: usize,
    /// What they were, as far as the generate loop has recorded it, for later prompts to reuse.
    pub content: Content,
    /// `[K, L, D]`: further inputs for the rows of the next step, which takes them.
    pub extra_inputs: Option<Array>,
    /// How many tokens a window must always be able to take back.
    pub tentative: usize,
    /// Whether recurrent layers must be able to take back what they read until the next rewind.
    pub is_guessing: bool,
    /// The length of the whole prompt, which one chunk of it cannot know.
    pub expected_len: usize,
    /// The tokens to allocate for, if the scheduler has planned that.
    pub capacity: usize,
    /// Whether the keys were rotated with LongRoPE's long table.
    pub long_rope: bool,
    /// Where the first prompt of its branch of a conversation ended. The snapshot there stays,
    /// since many templates write all that follows a question anew when the next one comes.
    pub branch_len: usize,
    /// Where its latest prompt asked for snapshots. Those stay too.
    pub pins: Vec<usize>,
    pub seat: Option<Slot>,
    /// Whether its guesses are made from `hidden`.
    pub keeps_hidden: bool,
    pub(super) hidden: Option<Hidden>,
    pub(super) batch: i32,
    pub(super) layers: Vec<State>,
    /// The earliest first.
    pub(super) snapshots: Vec<StateSnapshot>,
}

/// The final hidden states of the rows that a sequence's latest pass yielded.
#[derive(Clone)]
pub(super) struct Hidden {
    pub positions: Range<i32>,
    /// `[1, positions, D]`.
    pub states: Array,
}

/// What the layers that forget held after `len` tokens. The others are `Empty` here.
#[derive(Clone)]
pub(super) struct StateSnapshot {
    pub len: usize,
    pub layers: Vec<State>,
}

/// One layer's memory of one sequence.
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

    pub(super) fn bytes(&self) -> u64 {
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

impl Sequence {
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.layers.iter().flat_map(State::arrays)
    }

    pub fn bytes(&self) -> u64 {
        self.layers.iter().map(State::bytes).sum()
    }

    pub fn can_rewind(&self, len: usize) -> bool {
        len == 0 || (len <= self.len && self.layers.iter().all(|state| state.resumes_at(len)))
    }

    pub fn rewind(&mut self, len: usize) -> bool {
        if len == 0 {
            *self = Self::default();
        } else if self.can_rewind(len) {
            self.len = len;
            self.content.truncate(len);
            self.snapshots.retain(|snapshot| snapshot.len <= len);
            self.is_guessing = false;
            for state in &mut self.layers {
                if let State::Recurrent(recurrent) = state {
                    recurrent.settle(len as i32);
                }
            }
        }
        self.len == len
    }

    /// What each layer has shown that it keeps.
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

    pub(super) fn state(&mut self, layer: usize) -> &mut State {
        if self.layers.len() <= layer {
            self.layers.resize_with(layer + 1, State::default);
        }
        &mut self.layers[layer]
    }

    /// The tokens to make room for, when a pass that starts at `position` finds too little.
    pub(super) fn next_capacity(&self, position: usize) -> i32 {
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
}
