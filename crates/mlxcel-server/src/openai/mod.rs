//! OpenAI's chat and text completions, with what vLLM adds to them for trainers.

mod chat;
mod chat_choice;
mod choice;
mod choices;
mod completions;
mod rollout;
mod tokenizer;
mod tokens;

pub(crate) use chat::complete_chat;
pub(crate) use completions::complete_text;
pub(crate) use tokenizer::{detokenize, tokenize, tokenizer_info};
pub(crate) use tokens::generate_tokens;
