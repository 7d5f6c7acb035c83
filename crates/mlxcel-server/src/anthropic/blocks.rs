//! From Anthropic's content blocks to the parts of a message.

use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::request::{MessageBuilder, text_part};

/// Block types that are valid only at the top level of one role's turn.
const OF_TURNS: [&str; 5] =
    ["thinking", "tool_addition", "tool_removal", "tool_result", "tool_use"];

pub(super) fn blocks_of(content: Value, place: &str) -> Result<Vec<Value>> {
    match content {
        Value::String(text) => Ok(vec![json!({"type": "text", "text": text})]),
        Value::Array(blocks) => Ok(blocks),
        _ => Err(ApiError::invalid(place, "needs content that is a string or a list of blocks")),
    }
}

pub(super) fn text_field<'a>(block: &'a Value, name: &str, place: &str) -> Result<&'a str> {
    block[name].as_str().ok_or_else(|| {
        ApiError::invalid(place, format!("has a block that lacks the string `{name}`"))
    })
}

/// Adds the result of a tool, whether the client or Anthropic ran it.
pub(super) fn read_result(mut block: Value, builder: &mut MessageBuilder) -> Result<()> {
    let place = &builder.place;
    let id = text_field(&block, "tool_use_id", place)?;
    let fields = json!({"tool_call_id": id, "cache_control": block["cache_control"]});
    let state = match block["status"].as_str() {
        Some("running") => "The tool is still running.",
        status if status == Some("failed") || block["is_error"] == true => "The tool failed.",
        _ => "",
    };
    let mut parts = vec![state.into()];
    match block["content"].take() {
        Value::Null => {}
        found @ Value::Object(_) => read_found(found, place, &mut parts)?,
        content => read_parts(content, place, &mut parts)?,
    }
    builder.add_result(parts.into(), fields)
}

/// Adds the result of one of Anthropic's server tools.
fn read_found(mut found: Value, place: &str, parts: &mut Vec<Value>) -> Result<()> {
    match found["type"].as_str() {
        Some("tool_search_tool_search_result") => {
            read_parts(found["tool_references"].take(), place, parts)
        }
        Some("web_fetch_result") => {
            parts.push(text_field(&found, "url", place)?.into());
            read_part(found["content"].take(), place, parts)
        }
        _ => {
            parts.push(as_json(found));
            Ok(())
        }
    }
}

fn read_parts(content: Value, place: &str, parts: &mut Vec<Value>) -> Result<()> {
    blocks_of(content, place)?.into_iter().try_for_each(|block| read_part(block, place, parts))
}

/// Adds the parts for `block`. A block that is not converted here goes unchanged to `Message`, which
/// accepts it, replaces it with a note or refuses it.
pub(super) fn read_part(mut block: Value, place: &str, parts: &mut Vec<Value>) -> Result<()> {
    let labels = ["title", "context", "source"].iter().filter_map(|name| block[name].as_str());
    let heading = Value::from(Vec::from_iter(labels).join("\n"));
    let end = text_part("", &block);
    match (block["type"].as_str(), block["source"]["type"].as_str()) {
        (Some("text"), _) => parts.push(text_part(text_field(&block, "text", place)?, &block)),
        (Some("document"), Some("text")) => {
            parts
                .extend([heading, text_part(text_field(&block["source"], "data", place)?, &block)]);
        }
        (Some("document"), Some("content")) => {
            parts.push(heading);
            read_parts(block["source"]["content"].take(), place, parts)?;
            parts.push(end);
        }
        (Some("document"), _) => parts.extend([heading, block]),
        (Some("search_result"), _) => {
            parts.push(heading);
            read_parts(block["content"].take(), place, parts)?;
            parts.push(end);
        }
        (Some("browser_state" | "web_search_result"), _) => parts.extend([as_json(block), end]),
        (Some(kind), _) if OF_TURNS.contains(&kind) => {
            let complaint = format!("has a block of type `{kind}`, which is not supported there");
            return Err(ApiError::invalid(place, complaint));
        }
        (Some(_), _) => parts.push(block),
        (None, _) => return Err(ApiError::invalid(place, "has a block without a `type`")),
    }
    Ok(())
}

/// The block's JSON as a text, without what only Anthropic can read.
fn as_json(mut block: Value) -> Value {
    if let Value::Object(fields) = &mut block {
        fields.retain(|name, _| name != "cache_control" && !name.starts_with("encrypted_"));
    }
    block.to_string().into()
}
