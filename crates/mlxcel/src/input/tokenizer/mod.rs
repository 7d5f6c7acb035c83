//! Between text and token ids.

mod added_tokens;
mod class;
mod files;
mod older_files;
mod prompts;
mod sentencepiece;
mod text;

pub use text::{EncodedPrompt, Tokenizer};
