//! A reply's reasoning, text and tool calls.

mod bare_value;
mod call;
mod literal;
mod member;
mod parser;
mod part;
mod scanner;
mod tagged;
#[cfg(test)]
mod tests;

pub use parser::ReplyParser;
pub use part::ReplyPart;
