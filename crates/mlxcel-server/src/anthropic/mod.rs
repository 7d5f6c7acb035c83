//! Anthropic's Messages API.

mod events;
mod messages;
mod routes;
mod signature;

pub(crate) use routes::{ROUTE, count_tokens, create, reshape_errors};
