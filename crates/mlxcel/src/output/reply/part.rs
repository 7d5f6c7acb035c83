//! What a reply is made of.

use serde_json::Value;

/// A part of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReplyPart {
    /// A piece of the reasoning, such as what stands between `<think>` and `</think>`.
    Reasoning(String),
    /// A piece of the text for the user. Where that goes on after a call or reasoning, a blank line
    /// comes first.
    Text(String),
    /// A whole call of a tool.
    #[non_exhaustive]
    ToolCall {
        /// The tool.
        name: String,
        /// A JSON object.
        arguments: Value,
        /// The same as text, in which a number keeps all its digits. A [`Value`] holds only 64 bits.
        arguments_json: String,
    },
    /// A call of this tool has begun. Its arguments follow, and then the whole call.
    ToolCallStarted(String),
    /// The next piece of its arguments, as JSON in which numbers stand as the model wrote them.
    ToolCallArguments(String),
    /// The call that had begun is broken or cut off. What the model wrote of it follows as text.
    ToolCallAbandoned,
}
