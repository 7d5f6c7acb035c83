//! How each family marks its reasoning and its tool calls. A reply's parser and its grammar both
//! follow these tables.
//!
//! A marker is spelt as the family's template writes it. A reply may have any white space, or none,
//! around it and where it has some.

mod call_format;
mod calls;
pub(crate) mod harmony;
mod markup;
mod reasoning;
mod syntax;
mod tool;

pub(crate) use call_format::{Arguments, CallFormat, Head, Place, Repeat, Tags};
pub(crate) use calls::{CALL_FORMATS, HARMONY_RECIPIENT, asked_for_by};
pub(crate) use markup::{MarkerTokens, Markup};
pub(crate) use reasoning::{REASONING_FORMATS, ReasoningFormat};
pub(crate) use syntax::{JSON, PYTHON, Quote, Syntax};
pub use tool::Tool;
