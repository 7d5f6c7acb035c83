//! One stream of events for a request's answers, which each API translates.

mod blocks;
mod json;
mod protocol;
mod queued;
mod send;
mod start;
mod usage;

pub(crate) use blocks::{Block, BlockChange, BlockKind, Blocks};
pub(crate) use json::{JsonObject, RawJson, describe_token, finite, name_by_id, to_raw_json};
pub(crate) use protocol::{Frame, JsonLine, Protocol, named_frame};
pub(crate) use send::respond;
pub(crate) use start::{count_tokens, fit, prepare};
pub(crate) use usage::Usage;
