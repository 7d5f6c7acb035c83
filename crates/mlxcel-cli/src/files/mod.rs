//! Files as people write them by hand, or save them from other tools.

mod conversation;
mod json;
mod requests;
mod schema;
mod text;

pub use conversation::{
    ConversationFile, SAVED_CHAT_FORMAT, SAVED_CHAT_VERSION, read_conversation, take_conversation,
};
pub use json::parse as parse_json;
pub use requests::Requests;
pub use schema::{read_schema, schema_warnings};
pub use text::{has_piped_input, read_input};
