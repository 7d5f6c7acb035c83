//! From the items of a response's input to messages.

use mlxcel::Message;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, Result};
use crate::request::{Tools, content_of, message};

/// The items that make up one turn of the assistant.
#[derive(Default)]
struct Turn {
    thoughts: Vec<Value>,
    parts: Vec<Value>,
    calls: Vec<Value>,
}

pub(super) fn items_of(input: Value) -> Result<Vec<Value>> {
    match input {
        Value::String(text) => Ok(vec![json!({"role": "user", "content": text})]),
        Value::Array(items) => Ok(items),
        _ => Err(ApiError::invalid("input", "must be a string or a list of items")),
    }
}

pub(super) fn read_messages(
    instructions: Option<String>,
    items: Vec<Value>,
    tools: &Tools,
) -> Result<Vec<Message>> {
    let mut messages =
        Vec::from_iter(instructions.filter(|text| !text.is_empty()).map(Message::system));
    let mut turn = Turn::default();
    for (index, item) in items.iter().enumerate() {
        let place = format!("input[{index}]");
        let lacks = |name: &str| ApiError::invalid(&place, format!("lacks the string `{name}`"));
        let call_id = item["call_id"].as_str().ok_or_else(|| lacks("call_id"));
        let kind = item["type"].as_str().unwrap_or(if item["role"].is_null() {
            "item_reference"
        } else {
            "message"
        });
        let mut fields = Map::new();
        match kind {
            "message" if item["role"] == "assistant" => {
                turn.parts.extend(parts_of(&item["content"], &place)?)
            }
            "message" => {
                fields.insert("role".into(), item["role"].clone());
                fields.insert("content".into(), content_of(parts_of(&item["content"], &place)?));
            }
            "reasoning" => {
                let written =
                    [&item["content"], &item["summary"]].into_iter().filter_map(Value::as_array);
                let parts =
                    written.into_iter().find(|parts| !parts.is_empty()).into_iter().flatten();
                turn.thoughts
                    .extend(parts.filter_map(|part| part["text"].as_str()).map(Value::from));
            }
            "function_call" | "custom_tool_call" => {
                let name = tools.name_of(item).ok_or_else(|| lacks("name"))?;
                let arguments = if kind == "function_call" {
                    item["arguments"].clone()
                } else {
                    json!({"input": item["input"]})
                };
                let function = json!({"name": name, "arguments": arguments});
                turn.calls.push(json!({"id": call_id?, "type": "function", "function": function}));
            }
            "function_call_output" | "custom_tool_call_output" => {
                fields.insert("role".into(), "tool".into());
                fields.insert("content".into(), content_of(parts_of(&item["output"], &place)?));
                fields.insert("tool_call_id".into(), call_id?.into());
            }
            // The first are among the tools, and the second has nothing that a search found.
            "additional_tools" | "web_search_call" => {}
            "item_reference" if !item["id"].is_null() => {
                return Err(ApiError::invalid(
                    &place,
                    "refers to an item, but nothing is stored; send the item itself",
                ));
            }
            "item_reference" => {
                return Err(ApiError::invalid(&place, "needs a `type` or a `role`"));
            }
            _ => {
                return Err(ApiError::invalid(
                    &place,
                    format!("is of type `{kind}`, which is not supported"),
                ));
            }
        }
        if !fields.is_empty() {
            messages.extend(std::mem::take(&mut turn).into_message()?);
            messages.push(message(fields, &place)?);
        }
    }
    messages.extend(turn.into_message()?);
    Ok(messages)
}

/// Texts become strings. The library reads or refuses any other part.
fn parts_of(content: &Value, place: &str) -> Result<Vec<Value>> {
    let read = |part: &Value| match part["type"].as_str() {
        Some("input_text" | "output_text" | "text") if part["text"].is_string() => {
            part["text"].clone()
        }
        _ => part.clone(),
    };
    match content {
        Value::String(_) => Ok(vec![content.clone()]),
        Value::Array(parts) => Ok(parts.iter().map(read).collect()),
        _ => Err(ApiError::invalid(place, "needs content that is a string or a list of parts")),
    }
}

impl Turn {
    fn into_message(self) -> Result<Option<Message>> {
        let Self { thoughts, parts, calls } = self;
        if thoughts.is_empty() && parts.is_empty() && calls.is_empty() {
            return Ok(None);
        }
        let mut fields = Map::new();
        fields.insert("role".into(), "assistant".into());
        fields.insert("content".into(), content_of(parts));
        fields.extend(
            (!thoughts.is_empty()).then(|| ("reasoning_content".into(), content_of(thoughts))),
        );
        fields.insert("tool_calls".into(), calls.into());
        message(fields, "input").map(Some)
    }
}
