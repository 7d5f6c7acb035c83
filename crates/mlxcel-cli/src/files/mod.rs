//! Files as people write them by hand, or save them from other tools.

mod conversation;
mod json;
mod requests;
mod schema;
mod text;

pub use conversation::Conversation;
pub use json::Fields;
pub use requests::Requests;
pub use schema::{read_schema, unwrap_schema};
pub use text::{has_piped_input, read_input};
