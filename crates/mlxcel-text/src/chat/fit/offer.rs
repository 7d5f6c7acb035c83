//! Tells the model of the tools that its template does not show.

use std::collections::HashMap;

use serde_json::Value;

use crate::chat::Chat;
use crate::chat::message::{Content, Message, Part, Role};

const HERMES_CALL: &str = r#"<tool_call>{"name": NAME, "arguments": {...}}</tool_call>"#;

/// How the model is told of its tools, and how earlier calls are shown.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ToolOffer {
    NoTools,
    /// The template shows both the tools and the calls.
    ByTemplate,
    /// The tools are described in a message, and the template shows the calls.
    Described,
    /// The tools are described in a message, and calls and results are written into messages' text
    /// too.
    SpeltOut,
}

/// Describes in a message the tools that the template would not show, and leaves the others in
/// `chat.tools`. `call_example` is set if the template shows calls in a known format.
pub(crate) fn offer_tools(
    chat: &mut Chat,
    shows_tools: bool,
    call_example: Option<&str>,
) -> ToolOffer {
    let how_to_call = format!("To use one, reply with {}", call_example.unwrap_or(HERMES_CALL));
    let deferred = take_deferred(chat.tools.as_mut());
    let has_deferred = !deferred.is_empty();
    let has_listed = chat.tools.as_ref().is_some_and(|tools| !tools.is_empty());
    show_deferred(&mut chat.messages, deferred, (!has_listed).then_some(&how_to_call));
    let offer = match (shows_tools && has_listed, call_example) {
        _ if !has_listed && !has_deferred => return ToolOffer::NoTools,
        (true, _) => return ToolOffer::ByTemplate,
        (false, Some(_)) => ToolOffer::Described,
        (false, None) => ToolOffer::SpeltOut,
    };
    if let Some(tools) = chat.tools.take_if(|_| has_listed) {
        let listing: String = tools.iter().map(|tool| function(tool) + "\n").collect();
        let instructions = format!("You have these tools:\n{listing}{how_to_call}");
        describe(&mut chat.messages, instructions, offer);
    }
    offer
}

/// The function of a tool or of a call, as JSON.
pub(crate) fn function(entry: &Value) -> String {
    entry.get("function").unwrap_or(entry).to_string()
}

fn describe(messages: &mut Vec<Message>, instructions: String, offer: ToolOffer) {
    match (offer, messages.first_mut()) {
        // DeepSeek's models were trained with the tools after the system prompt.
        (ToolOffer::Described, Some(first)) if first.is_system() => {
            first.content.append(Content::Text(instructions));
        }
        (ToolOffer::Described, _) => messages.insert(0, Message::system(instructions)),
        (_, Some(first)) if matches!(first.role, Role::System | Role::User) => {
            first.content.surround(&(instructions + "\n\n"), "");
        }
        _ => messages.insert(0, Message::user(instructions + "\n\n")),
    }
}

/// Removes the tools that have `defer_loading`, and returns them by name. Listed at the prompt's
/// start, each tool that an agent adds would invalidate the cached conversation.
fn take_deferred(tools: Option<&mut Vec<Value>>) -> HashMap<String, Value> {
    let is_deferred = |tool: &mut Value| {
        let flag = tool.as_object_mut().and_then(|tool| tool.shift_remove("defer_loading"));
        flag.is_some_and(|flag| flag == true)
    };
    let named = |tool: Value| {
        Some((tool.get("function").unwrap_or(&tool)["name"].as_str()?.to_owned(), tool))
    };
    tools
        .into_iter()
        .flat_map(|tools| tools.extract_if(.., is_deferred))
        .filter_map(named)
        .collect()
}

/// Turns references to tools into text. The first reference to a deferred tool becomes its
/// definition.
fn show_deferred(
    messages: &mut [Message],
    mut deferred: HashMap<String, Value>,
    mut how_to_call: Option<&String>,
) {
    for message in messages {
        message.content.replace_parts(|part| {
            let Part::ToolReference { name, is_removed } = part else {
                return None;
            };
            if *is_removed {
                return Some(format!("You no longer have the tool `{name}`."));
            }
            let Some(tool) = deferred.remove(name) else {
                return Some(format!("You have the tool `{name}`."));
            };
            let how = how_to_call.take().map(|how| format!("\n{how}")).unwrap_or_default();
            Some(format!("You now have this tool:\n{}{how}", function(&tool)))
        });
    }
}
