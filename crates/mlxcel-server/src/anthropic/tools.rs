//! Anthropic's kinds of tools, and its choice among them.

use mlxcel::{Chat, GenerateOptions};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::request::{Fields, Tools};

pub(super) fn add_tool(tools: &mut Tools, tool: &Value) -> Result<()> {
    let (description, schema) = match tool["type"].as_str() {
        None | Some("custom") => (tool["description"].as_str(), tool["input_schema"].clone()),
        Some(kind) => match predefined(kind) {
            Some((description, schema)) => (Some(description), schema),
            None => {
                tools.leave_out(kind);
                return Ok(());
            }
        },
    };
    let examples = tool["input_examples"].as_array().into_iter().flatten();
    let lines = examples.map(|example| format!("An example of its input: {example}"));
    let lines = Vec::from_iter(description.map(String::from).into_iter().chain(lines));
    let described = json!({
        "name": tool["name"], "description": (!lines.is_empty()).then(|| lines.join("\n")),
        "strict": tool["strict"], "defer_loading": tool["defer_loading"],
    });
    tools.add_function(&described, &schema, None)
}

/// The description and the schema of a tool that the client runs, and that a request does not
/// describe, because Anthropic's models know it from their training.
fn predefined(kind: &str) -> Option<(&'static str, Value)> {
    let (family, date) = kind.rsplit_once('_')?;
    let text = json!({"type": "string"});
    let mut properties = json!({
        "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
        "path": text, "view_range": {"type": "array", "items": {"type": "integer"}},
        "file_text": text, "old_str": text, "new_str": text, "insert_line": {"type": "integer"},
        "insert_text": text,
    });
    let (description, required) = match family {
        "bash" => {
            properties = json!({"command": text, "restart": {"type": "boolean"}});
            ("Runs `command` in a bash shell, which keeps its state until a `restart`.", json!([]))
        }
        "text_editor" if date < "20250728" => {
            properties.as_object_mut()?.shift_remove("insert_text");
            let description = "Views or edits a file. `view` shows a file or a folder, `create` \
                writes `file_text`, `str_replace` replaces the only `old_str` with `new_str`, and \
                `insert` puts `new_str` behind the line `insert_line`.";
            (description, json!(["command", "path"]))
        }
        "text_editor" => {
            let description = "Views or edits a file. `view` shows a file or a folder, `create` \
                writes `file_text`, `str_replace` replaces the only `old_str` with `new_str`, and \
                `insert` puts `insert_text` behind the line `insert_line`.";
            (description, json!(["command", "path"]))
        }
        "memory" => {
            properties["command"]["enum"]
                .as_array_mut()?
                .extend(["delete", "rename"].map(Value::from));
            properties["old_path"] = text.clone();
            properties["new_path"] = text;
            let description = "Keeps notes between conversations, as files in /memories. `view` \
                shows a file or a folder, `create` writes `file_text`, `str_replace` replaces the \
                only `old_str` with `new_str`, `insert` puts `insert_text` behind the line \
                `insert_line`, `delete` removes `path`, and `rename` moves `old_path` to `new_path`.";
            (description, json!(["command"]))
        }
        "wait" => {
            properties = json!({"timeout_seconds": {"type": "integer"}});
            ("Waits until a tool that is still running has a result.", json!([]))
        }
        _ => return None,
    };
    Some((description, json!({"type": "object", "properties": properties, "required": required})))
}

/// Takes `tool_choice`, and hands `tools` to `chat`.
pub(super) fn offer_tools(
    tools: &mut Tools,
    fields: &mut Fields,
    chat: &mut Chat,
    options: &mut GenerateOptions,
) -> Result<()> {
    let choice = fields.take("tool_choice")?.unwrap_or(json!({"type": "auto"}));
    options.parallel_tool_calls =
        choice["disable_parallel_tool_use"].as_bool().map(|is_off| !is_off);
    let as_openais = match choice["type"].as_str() {
        Some(mode @ ("auto" | "none")) => mode.into(),
        Some("any") => "required".into(),
        Some("tool") => choice,
        _ => {
            return Err(ApiError::invalid(
                "tool_choice",
                "must be of type auto, any, tool or none",
            ));
        }
    };
    tools.offer(Some(as_openais), chat, options)
}
