//! What the APIs' requests have in common.

mod body;
mod conversation;
mod fields;
mod generation;
mod tools;

pub(crate) use conversation::{
    content_of, conversation, message, set_effort, set_thinking, take_variables,
};
pub(crate) use fields::{Fields, Receipt, count_values};
pub(crate) use generation::{Generation, set_format, take_limit};
pub(crate) use tools::{Declared, Tools};
