//! What a reply is made of.

use serde_json::{Map, Value, json};

use crate::chat::Message;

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
        /// The tool's name.
        name: String,
        /// The arguments, as a JSON object.
        arguments: Value,
        /// The arguments as text, in which a number keeps all its digits. A [`Value`] holds only 64
        /// bits.
        arguments_json: String,
    },
    /// A call of this tool has begun. Its arguments follow, and then the whole call.
    ToolCallStarted(String),
    /// The next piece of the started call's arguments, as JSON in which numbers stand as the model
    /// wrote them.
    ToolCallArguments(String),
    /// The call that had begun is broken or cut off. What the model wrote of it follows as text.
    ToolCallAbandoned,
}

/// The assistant's message that `parts` make up, for the next turn of a conversation.
pub fn to_message(parts: &[ReplyPart]) -> Message {
    let mut text = String::new();
    let mut reasoning = String::new();
    let mut calls = Vec::new();
    for part in parts {
        match part {
            ReplyPart::Text(piece) => text += piece,
            ReplyPart::Reasoning(piece) => reasoning += piece,
            ReplyPart::ToolCall { name, arguments, arguments_json } => {
                let printed = arguments.to_string();
                let arguments =
                    if printed == *arguments_json { arguments } else { &json!(arguments_json) };
                let function = json!({"name": name, "arguments": arguments});
                calls.push(json!({"type": "function", "function": function}));
            }
            _ => {}
        }
    }
    let mut fields = Map::new();
    fields.extend((!reasoning.is_empty()).then(|| ("reasoning_content".into(), reasoning.into())));
    fields.extend((!calls.is_empty()).then(|| ("tool_calls".into(), calls.into())));
    Message::assistant(text).with_fields(fields)
}
