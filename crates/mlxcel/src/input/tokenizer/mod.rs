//! Between text and token ids.

mod added_tokens;
mod chats;
mod class;
mod files;
mod ids;
mod older_files;
mod passages;
mod prompts;
mod sentencepiece;
mod text;

pub(crate) use passages::{Passage, PassageTokenizer};
pub(crate) use prompts::Bounds;
pub use text::{EncodedPrompt, Tokenizer};
