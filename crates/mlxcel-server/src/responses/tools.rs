//! The Responses API's kinds of tools, and the items that their calls become.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::reply::JsonObject;
use crate::request::{DeclaredTool, ToolKind, Tools};

/// The description of `apply_patch`. A request has none, since OpenAI's models know the tool from
/// their training.
const ABOUT_PATCHES: &str = "Creates, updates or deletes one file. To create it, `diff` has each of \
    its lines after a `+`. To update it, `diff` has a hunk for each change: a line `@@`, and then \
    lines that start with a space if they stay, with `-` if they go and with `+` if they are new.";

/// Adds `tool`, and says whether the model gets it.
pub(super) fn add_tool(tools: &mut Tools, tool: &Value, namespace: Option<&str>) -> Result<bool> {
    match tool["type"].as_str() {
        Some("function") => tools.add_function(tool, &tool["parameters"], namespace)?,
        Some("custom") => tools.add_custom(tool, namespace)?,
        Some("namespace") => {
            for inner in tool["tools"].as_array().into_iter().flatten() {
                add_tool(tools, inner, tool["name"].as_str())?;
            }
        }
        Some(name @ "tool_search") if tool["execution"] == "client" => {
            let described = json!({"name": name, "description": tool["description"]});
            tools.add(ToolKind::Search, &described, &tool["parameters"], None)?;
        }
        Some(name @ "apply_patch") => {
            let text = json!({"type": "string"});
            let kinds =
                json!({"type": "string", "enum": ["create_file", "update_file", "delete_file"]});
            let parameters = json!({
                "type": "object", "properties": {"type": kinds, "path": text, "diff": text},
                "required": ["type", "path", "diff"], "additionalProperties": false,
            });
            // Strict, because the item's type leaves no room for another form.
            let described = json!({"name": name, "description": ABOUT_PATCHES, "strict": true});
            tools.add(ToolKind::Patch, &described, &parameters, None)?;
        }
        Some(kind) => {
            tools.leave_out(kind);
            return Ok(false);
        }
        None => return Err(ApiError::invalid("tools", "must each have a `type`")),
    }
    Ok(true)
}

/// The item of a call, without its ids and its status. `text` is the text of the call's block.
pub(super) fn describe_call(tool: &DeclaredTool, text: &str, is_done: bool) -> JsonObject {
    let streamed = if is_done { text } else { "" };
    let arguments = || serde_json::from_str::<&RawValue>(text).expect("a whole call has JSON");
    let call = match tool.kind {
        ToolKind::Function => JsonObject::of(
            json!({"type": "function_call", "name": tool.name, "arguments": streamed}),
        ),
        ToolKind::Custom => JsonObject::of(
            json!({"type": "custom_tool_call", "name": tool.name, "input": streamed}),
        ),
        ToolKind::Search => {
            JsonObject::of(json!({"type": "tool_search_call", "execution": "client"}))
                .with("arguments", arguments())
        }
        ToolKind::Patch => {
            JsonObject::of(json!({"type": "apply_patch_call"})).with("operation", arguments())
        }
    };
    match &tool.namespace {
        Some(namespace) => call.with("namespace", namespace),
        None => call,
    }
}
