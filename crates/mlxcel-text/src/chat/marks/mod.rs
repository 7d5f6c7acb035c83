//! Words and characters that are planted in a chat before rendering, and found again in its text.

mod cache_points;
mod continuation;
mod escape;
mod numbers;

pub(crate) use cache_points::CachePoints;
pub(crate) use continuation::Continuation;
pub(crate) use escape::{ControlTokens, EscapeMark, Privilege};
pub(crate) use numbers::NumberSpellings;
