//! Text in: from a conversation and its options to token ids.

mod conversation;
mod grammar;
mod message;
mod options;
mod part;
mod prompt;
mod schema;
mod schema_limits;
mod spellings;
mod template;
mod tokenizer;

pub use message::Message;
pub use options::GenerateOptions;
pub use prompt::{Chat, Prompt};
pub(crate) use schema::Schema;
pub use template::template_in;
pub(crate) use tokenizer::Bounds;
pub use tokenizer::{EncodedPrompt, Tokenizer};
