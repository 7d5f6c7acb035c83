//! Holds a reply to a JSON schema, or to its tools' schemas in the family's format, through llguidance.

mod branches;
mod compiler;
mod keywords;
mod lark;
mod limits;
mod reply;
mod shape;
mod strings;
#[cfg(test)]
mod tests;
mod values;

pub(crate) use compiler::{Compiler, Grammar};
pub(crate) use shape::{AnswerShape, ReasoningShape, ReplyShape, Schema};
