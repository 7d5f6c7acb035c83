//! What a model remembers of the sequences that it has read.

mod arrange;
mod attention;
mod content;
mod id;
mod inputs;
mod journal;
mod kv;
mod pattern;
mod place;
mod prediction;
mod raw;
mod recurrence;
mod recurrent;
mod replay;
mod segment;
mod sequence;
mod shapes;
mod slab;
mod slab_pass;
mod snapshot;
mod span;
mod stacks;
mod stand_in;
mod step;
mod store;
#[cfg(test)]
mod tests;

pub(crate) use content::Content;
pub use content::ImageSpan;
pub use id::SequenceId;
pub(crate) use journal::{Edit, Journal};
pub(crate) use kv::WINDOW_ROOM;
pub(crate) use pattern::View;
pub use pattern::{AttentionPattern, ImageSight};
pub(crate) use place::{Arrangement, Place};
pub(crate) use raw::{RawLayers, RawSnapshot, RawState};
pub(crate) use recurrence::Recurrence;
pub(crate) use segment::Segment;
pub(crate) use sequence::{MAX_LEN, Sequence};
pub(crate) use shapes::{LayerShape, TensorShape};
pub(crate) use slab::MAX_DRAFT_TOKENS;
pub(crate) use snapshot::{MAX_SNAPSHOTS, UNDO, WORTH_SHARING, pins};
pub use step::Step;
pub(crate) use step::{Input, Side};
pub use store::Cache;
