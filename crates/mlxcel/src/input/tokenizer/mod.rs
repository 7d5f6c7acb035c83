//! Between text and token ids.

mod added_tokens;
mod chats;
mod class;
mod files;
mod ids;
mod media;
mod older_files;
mod passages;
mod prompts;
mod sentencepiece;
mod text;

pub(crate) use ids::Bounds;
pub(crate) use passages::{Passage, PassageTokenizer};
pub use text::{EncodedPrompt, Tokenizer};
