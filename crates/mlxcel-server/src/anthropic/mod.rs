//! Anthropic's Messages API.

mod blocks;
mod events;
mod messages;
mod routes;
mod signature;
mod tools;

pub(crate) use routes::{ROUTE, count_tokens, create};
