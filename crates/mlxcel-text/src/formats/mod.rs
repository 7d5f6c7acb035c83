//! How each family marks its reasoning and its tool calls. The reply parser and the grammar both
//! follow these tables.
//!
//! A marker is a fixed text such as `<tool_call>`, spelt here as the family's template writes it. A
//! reply may have any white space, or none, around a marker and wherever the marker has some.

mod call_format;
mod call_markup;
mod calls;
pub(crate) mod harmony;
mod markup;
mod reasoning;
mod syntax;
mod tool;

pub(crate) use call_format::{Arguments, CallFormat, CallPlace, Head, Repeat, Tags};
pub(crate) use call_markup::call_markup;
pub(crate) use calls::{CALL_FORMATS, HARMONY_RECIPIENT, asked_for_by};
pub(crate) use markup::{MarkerTokens, Markup};
pub(crate) use reasoning::{REASONING_FORMATS, ReasoningFormat};
pub(crate) use syntax::{JSON, PYTHON, Quote, Syntax};
pub use tool::Tool;
