//! Between text and token ids.

mod prompts;
mod text;

pub use text::{EncodedPrompt, Tokenizer};
