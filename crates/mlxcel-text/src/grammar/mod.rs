//! Structured output: grammars that hold a reply to a JSON schema, a regular expression, or its
//! tools' schemas in the family's format. llguidance computes their token masks.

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
pub use compiler::Grammar;
pub(crate) use compiler::GrammarCompiler;
pub use input_grammar::InputGrammar;
pub(crate) use shape::{AnswerShape, ReasoningShape, ReplyShape, Schema};
