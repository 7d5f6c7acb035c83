//! One stream of events for a request's answers, which each API translates.

mod blocks;
mod json;
mod protocol;
mod send;
mod start;
mod usage;
mod waiting;

pub(crate) use blocks::{Block, Blocks, Change, Kind};
pub(crate) use json::{Object, Written, describe_token, finite, name_by_id, write};
pub(crate) use protocol::{Frame, Protocol, named_frame};
pub(crate) use send::respond;
pub(crate) use start::{count_tokens, prepare};
pub(crate) use usage::Usage;
