//! Text out: from token ids to streamed text, reasoning and tool calls.

mod conclusion;
mod detokenizer;
mod event;
mod reply;
mod stop;
mod transcript;

pub(crate) use conclusion::conclude;
pub(crate) use detokenizer::Detokenizer;
pub use event::{Completion, Event};
pub use reply::{ReplyParser, ReplyPart};
pub(crate) use transcript::Transcript;
