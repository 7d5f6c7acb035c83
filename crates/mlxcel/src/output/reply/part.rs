//! What a reply is made of.

use serde_json::Value;

/// A part of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReplyPart {
    /// A piece of what stands between `<think>` and `</think>`.
    Reasoning(String),
    /// A piece of the text for the user.
    Text(String),
    /// A whole call of a tool.
    #[non_exhaustive]
    ToolCall {
        /// The tool.
        name: String,
        /// A JSON object.
        arguments: Value,
    },
}
