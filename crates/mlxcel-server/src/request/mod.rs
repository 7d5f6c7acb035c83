//! The one reader of requests: what the server's APIs and a batch's lines have in common.

mod body;
mod chat;
mod conversation;
mod fields;
mod generation;
mod query;
mod received;
mod shape;
mod slips;
mod tools;
mod transcript;

pub use chat::{ChatRequest, take_messages, take_template_settings, take_tools};
pub(crate) use conversation::{conversation, set_effort, set_thinking, take_variables};
pub use fields::Fields;
pub(crate) use fields::count_values;
pub use generation::Generation;
pub(crate) use generation::{take_count, take_limit, take_scores};
pub(crate) use query::Query;
pub(crate) use received::{Receipt, Received};
pub use shape::unwrap_schema;
pub(crate) use shape::{set_format, take_format};
pub use slips::is_near_miss;
pub use tools::Tools;
pub(crate) use tools::{Declared, ToolKind};
pub(crate) use transcript::{Removed, Transcript, text_part};
