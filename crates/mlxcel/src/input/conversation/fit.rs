//! From the conventions of clients to those of one template.

use serde_json::Value;

use super::Profile;
use crate::input::message::Role;
use crate::{Chat, Message};

/// What every template wants. It comes before escaping, as JSON can hide a token in `\u` escapes.
pub(in crate::input) fn normalize(mut chat: Chat) -> Chat {
    for message in &mut chat.messages {
        if message.role == Role::Developer {
            message.role = Role::System;
        }
        parse_arguments(message);
    }
    chat
}

/// What this template wants. It comes after escaping, as the tags that it writes are meant.
pub(in crate::input) fn fit(mut chat: Chat, profile: &Profile) -> Chat {
    if let Some(tools) = chat.tools.take_if(|tools| !profile.shows_tools && !tools.is_empty()) {
        spell_out(&mut chat.messages, &tools);
    }
    chat
}

/// OpenAI's API has a call's arguments as a text of JSON, and templates as an object.
fn parse_arguments(message: &mut Message) {
    let calls = message.tool_calls_mut();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(parsed) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok()) {
            *arguments = parsed;
        }
    }
}

/// For a template that shows no tools: writes them, their calls and their results into the text of
/// the messages, in the Qwen/Hermes format.
fn spell_out(messages: &mut [Message], tools: &[Value]) {
    let function = |entry: &Value| entry.get("function").unwrap_or(entry).to_string();
    let listing: String = tools.iter().map(|tool| function(tool) + "\n").collect();
    let mut instructions = Some(format!(
        "You have these tools:\n{listing}To use one, reply with \
         <tool_call>{{\"name\": NAME, \"arguments\": {{...}}}}</tool_call>\n\n"
    ));
    for message in messages {
        let mut before = instructions.take().unwrap_or_default();
        let mut after = String::new();
        for call in message.tool_calls_mut() {
            after += &format!("<tool_call>{}</tool_call>", function(call));
        }
        message.fields.shift_remove("tool_calls");
        if message.role == Role::Tool {
            message.role = Role::User;
            before += "<tool_response>";
            after += "</tool_response>";
        }
        message.content.surround(&before, &after);
    }
}
