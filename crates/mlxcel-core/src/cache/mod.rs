//! What a model remembers of the sequences that it has read.

mod attention;
mod history;
mod pattern;
mod prefix;
mod recurrence;
mod recurrent;
mod sequence;
mod step;
mod store;

pub use pattern::AttentionPattern;
pub(crate) use prefix::{Mark, Match};
pub(crate) use recurrence::Recurrence;
pub(crate) use sequence::Sequence;
pub(crate) use step::Side;
pub use step::Step;
pub use store::{Cache, SequenceId};
