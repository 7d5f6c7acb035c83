//! OpenAI's chat and text completions.

mod chat;
mod chat_choice;
mod choice;
mod choices;
mod completions;

pub(crate) use chat::complete_chat;
pub(crate) use completions::complete_text;
