//! Text in: from a conversation and its options to token ids.

mod adapter;
mod content;
mod conversation;
mod exact;
mod expectation;
mod footprint;
mod grammar;
mod message;
mod options;
mod part;
mod prompt;
mod rules;
mod spellings;
mod template;
mod tokenizer;

pub use adapter::Adapter;
pub(crate) use adapter::WeakAdapter;
pub use exact::ExactJson;
pub(crate) use expectation::{Expectation, Reading};
pub(crate) use grammar::Check;
pub use grammar::InputGrammar;
pub use message::Message;
pub use options::{GenerateOptions, ToolChoice};
pub use prompt::{Chat, Prompt};
pub(crate) use rules::Rules;
pub(crate) use template::Templates;
pub use template::template_in;
pub(crate) use tokenizer::{Bounds, Passage, PassageTokenizer};
pub use tokenizer::{EncodedPrompt, Tokenizer};
