//! From Anthropic's content blocks to messages.

use mlxcel::Message;
use serde_json::{Map, Value, json};

use super::signature;
use crate::error::{ApiError, Result};
use crate::request::{content_of, message};

/// Claude Code opens its system text with such a line. It changes from request to request, so nothing
/// after it would ever come from the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub(super) fn read_messages(system: Option<Value>, turns: Vec<Value>) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    if let Some(system) = system {
        read_turn("system", system, "system", &mut messages)?;
    }
    for (index, mut turn) in turns.into_iter().enumerate() {
        let place = format!("messages[{index}]");
        let content = turn.get_mut("content").map(Value::take).unwrap_or_default();
        match turn["role"].as_str() {
            Some(role @ ("user" | "assistant" | "system")) => {
                read_turn(role, content, &place, &mut messages)?
            }
            _ => {
                return Err(ApiError::invalid(
                    &place,
                    "needs the `role` user, assistant or system",
                ));
            }
        }
    }
    Ok(messages)
}

/// A conversation that ends with the assistant's text asks for more of that text.
pub(super) fn ends_with_prefill(turns: &[Value]) -> bool {
    turns.last().is_some_and(|turn| {
        let last_block = turn["content"].as_array().and_then(|blocks| blocks.last());
        turn["role"] == "assistant" && last_block.is_none_or(|block| block["type"] == "text")
    })
}

/// A turn is a message for each result of a tool, and one for the rest.
fn read_turn(role: &str, content: Value, place: &str, messages: &mut Vec<Message>) -> Result<()> {
    let earlier = messages.len();
    let mut parts = Vec::new();
    let mut thoughts = Vec::new();
    let mut calls = Vec::new();
    for mut block in blocks_of(content, place)? {
        match (role, block["type"].as_str()) {
            ("assistant", Some("thinking")) => {
                let hidden = block["signature"].as_str().and_then(signature::reasoning_in);
                thoughts.extend(block["thinking"].as_str().map(Value::from));
                thoughts.extend(hidden.map(Value::from));
            }
            // Only Anthropic can read it.
            ("assistant", Some("redacted_thinking")) => {}
            ("assistant", Some("tool_use")) => {
                let function = json!({"name": text_field(&block, "name", place)?, "arguments": block["input"]});
                calls.push(json!({"id": text_field(&block, "id", place)?, "type": "function", "function": function}));
            }
            ("user", Some("tool_result")) => {
                let mut fields = fields_of("tool", result_of(&mut block, place)?);
                fields.insert(
                    "tool_call_id".into(),
                    text_field(&block, "tool_use_id", place)?.into(),
                );
                messages.push(message(fields, place)?);
            }
            _ => read_part(block, place, &mut parts)?,
        }
    }
    if role == "system" {
        parts.iter_mut().for_each(drop_billing_header);
    }
    let content = content_of(parts);
    if content == "" && (role == "system" || messages.len() > earlier) {
        return Ok(());
    }
    let mut fields = fields_of(role, content);
    let reasoning = content_of(thoughts);
    fields.extend((reasoning != "").then(|| ("reasoning_content".into(), reasoning)));
    fields.insert("tool_calls".into(), calls.into());
    messages.push(message(fields, place)?);
    Ok(())
}

fn result_of(block: &mut Value, place: &str) -> Result<Value> {
    let mut parts = Vec::from_iter((block["is_error"] == true).then(|| "The tool failed.".into()));
    if let Some(content) =
        block.get_mut("content").map(Value::take).filter(|content| !content.is_null())
    {
        read_parts(content, place, &mut parts)?;
    }
    Ok(content_of(parts))
}

fn read_parts(content: Value, place: &str, parts: &mut Vec<Value>) -> Result<()> {
    blocks_of(content, place)?.into_iter().try_for_each(|block| read_part(block, place, parts))
}

fn read_part(mut block: Value, place: &str, parts: &mut Vec<Value>) -> Result<()> {
    let labels = ["title", "context", "source"].iter().filter_map(|name| block[name].as_str());
    let heading = Value::from(Vec::from_iter(labels).join("\n"));
    match (block["type"].as_str(), block["source"]["type"].as_str()) {
        (Some("text"), _) => parts.push(text_field(&block, "text", place)?.into()),
        (Some("image"), _) => parts.push(block),
        (Some("document"), Some("text")) => {
            parts.extend([heading, text_field(&block["source"], "data", place)?.into()])
        }
        (Some("document"), Some("content")) => {
            parts.push(heading);
            read_parts(block["source"]["content"].take(), place, parts)?;
        }
        (Some("document"), _) => {
            return Err(ApiError::invalid(
                place,
                "has a document that is not plain text, which no model here reads",
            ));
        }
        (Some("search_result"), _) => {
            parts.push(heading);
            read_parts(block["content"].take(), place, parts)?;
        }
        (Some("tool_reference"), _) => parts.push(text_field(&block, "tool_name", place)?.into()),
        (Some(kind), _) => {
            return Err(ApiError::invalid(
                place,
                format!("has a block of type `{kind}`, which is not supported there"),
            ));
        }
        (None, _) => return Err(ApiError::invalid(place, "has a block without a `type`")),
    }
    Ok(())
}

fn blocks_of(content: Value, place: &str) -> Result<Vec<Value>> {
    match content {
        Value::String(text) => Ok(vec![json!({"type": "text", "text": text})]),
        Value::Array(blocks) => Ok(blocks),
        _ => Err(ApiError::invalid(place, "needs content that is a string or a list of blocks")),
    }
}

fn text_field<'a>(block: &'a Value, name: &str, place: &str) -> Result<&'a str> {
    block[name].as_str().ok_or_else(|| {
        ApiError::invalid(place, format!("has a block that lacks the string `{name}`"))
    })
}

fn fields_of(role: &str, content: Value) -> Map<String, Value> {
    Map::from_iter([("role".into(), role.into()), ("content".into(), content)])
}

fn drop_billing_header(part: &mut Value) {
    if let Value::String(text) = part {
        *text =
            text.split_inclusive('\n').filter(|line| !line.starts_with(BILLING_HEADER)).collect();
    }
}
