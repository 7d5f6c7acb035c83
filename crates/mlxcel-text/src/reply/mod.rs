//! From a model's output to reasoning, text and tool calls, and what a request expects of them.

mod budget;
mod call;
mod format;
mod header;
mod options;
mod parser;
mod part;
mod scanner;
mod stop;
#[cfg(test)]
mod tests;
mod transcript;

pub use budget::ReasoningBudget;
pub use format::ReplyFormat;
pub use options::{ReplyOptions, ToolChoice, expect_continuation, expect_reply};
pub use parser::ReplyParser;
pub use part::{ReplyPart, to_message};
pub use transcript::{Delta, StopOptions, Transcript};
