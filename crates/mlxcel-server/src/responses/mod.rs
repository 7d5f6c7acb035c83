//! OpenAI's Responses API, with nothing stored.

mod events;
mod input;
mod route;

pub(crate) use route::create;
