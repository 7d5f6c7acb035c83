//! A reply's reasoning, text and tool calls.

mod bare_value;
mod call;
mod header;
mod literal;
mod member;
mod parameters;
mod parser;
mod part;
mod remains;
mod scanner;
mod tagged;
#[cfg(test)]
mod tests;
mod value_end;

pub use parser::ReplyParser;
pub use part::ReplyPart;
