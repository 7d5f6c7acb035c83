//! What a model remembers of the sequences that it has read.

mod attention;
mod content;
mod history;
mod inputs;
mod pattern;
mod recurrence;
mod recurrent;
mod sequence;
mod step;
mod store;

pub(crate) use content::Content;
pub use content::{Digest, ImageSpan};
pub use pattern::AttentionPattern;
pub(crate) use recurrence::Recurrence;
pub(crate) use sequence::Sequence;
pub(crate) use step::Side;
pub use step::Step;
pub use store::{Cache, SequenceId};
