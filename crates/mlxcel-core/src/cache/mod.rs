//! The state that a model keeps for each sequence: its KV cache, and any recurrent state.
//!
//! A [`Cache`] holds that state and what identifies it. What a forward pass does is in a
//! [`Batch`](crate::Batch).

mod arrange;
mod content;
mod journal;
mod kv;
mod pair;
mod pattern;
mod place;
mod raw;
mod recurrent;
mod sequence;
mod shapes;
mod size;
mod slab;
mod stacks;
mod store;

pub(crate) use arrange::{arrange, compact};
pub(crate) use content::Content;
pub use content::ImageSpan;
pub(crate) use journal::{Edit, Journal};
pub(crate) use kv::{KvCache, TIME, WINDOW_ROOM, zeros};
pub(crate) use pair::Caches;
pub use pattern::AttentionPattern;
pub(crate) use place::{Arrangement, Place};
pub(crate) use raw::{RawLayers, RawSnapshot, RawState};
pub(crate) use recurrent::RecurrentState;
pub use sequence::SequenceId;
pub(crate) use sequence::{MAX_LEN, MAX_SNAPSHOTS, Sequence, State, UNDO, WORTH_SHARING, pins};
pub(crate) use shapes::{LayerShape, TensorShape};
pub(crate) use size::MlxAttention;
pub use size::StateSize;
pub(crate) use slab::{MAX_DRAFT_TOKENS, Slab};
pub(crate) use stacks::separate_stacks;
pub use store::Cache;
