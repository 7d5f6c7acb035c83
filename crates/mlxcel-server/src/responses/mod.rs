//! OpenAI's Responses API, with nothing stored.

mod events;
mod input;
mod items;
mod route;
mod tools;

pub(crate) use route::{count_tokens, create};
