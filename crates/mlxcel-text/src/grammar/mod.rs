//! Holds a reply to a JSON schema, or to its tools' schemas in the family's format, through llguidance.

mod branches;
mod check;
mod compiler;
mod input_grammar;
mod keywords;
mod lark;
mod limits;
mod members;
mod patterns;
mod reply;
mod shape;
mod strings;
mod tagged;
#[cfg(test)]
mod tests;
mod values;

pub use check::Check;
pub(crate) use compiler::Compiler;
pub use compiler::Grammar;
pub use input_grammar::InputGrammar;
pub(crate) use shape::{AnswerShape, ReasoningShape, ReplyShape, Schema};
