//! A reply's reasoning, text and tool calls.

mod calls;
mod parser;
mod part;
#[cfg(test)]
mod tests;

pub use parser::ReplyParser;
pub use part::ReplyPart;
