//! The one reader of requests: what the server's APIs and a batch's lines have in common.

mod body;
mod chat;
mod conversation;
mod fields;
mod generation;
mod message_builder;
mod query;
mod received;
mod structured;
mod tools;
mod typos;
mod upload;

pub use chat::{ChatRequest, take_messages, take_template_settings, take_tools};
pub(crate) use conversation::{conversation, message, set_effort, set_thinking, take_variables};
pub use fields::Fields;
pub(crate) use fields::count_values;
pub use generation::GenerationParams;
pub(crate) use generation::{take_count, take_limit, take_logprobs};
pub(crate) use message_builder::{MessageBuilder, RemovedTools, text_part};
pub(crate) use query::Query;
pub(crate) use received::{Receipt, Received};
pub use structured::unwrap_schema;
pub(crate) use structured::{set_format, take_format};
pub use tools::Tools;
pub(crate) use tools::{DeclaredTool, ToolKind};
pub use typos::is_typo_of;
pub(crate) use upload::Upload;
