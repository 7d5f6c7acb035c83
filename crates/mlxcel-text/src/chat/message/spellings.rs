//! Other clients' spellings of a message, rewritten as OpenAI's chat API has them.

use mlxcel_base::{Error, Result};
use serde_json::{Map, Value, json};

/// The fields that can hold a message's reasoning. The first that has a text counts.
pub(crate) const REASONING_FIELDS: [&str; 4] =
    ["reasoning_content", "reasoning", "thinking", "reasoning_details"];

/// Rewrites a message's `fields` in OpenAI's form. `role` is the role's canonical name.
pub(crate) fn respell(role: &str, fields: &mut Map<String, Value>) -> Result<()> {
    respell_calls(fields)?;
    if role == "assistant" {
        lift_reasoning(fields);
        show_refusal(fields);
    }
    if role == "tool" {
        respell_result(fields);
    }
    attach_images(fields)
}

/// The reasoning in `value`: a text, an object that holds one, or a list of those. Encrypted items
/// have none.
pub(crate) fn reasoning_in(value: &Value) -> Option<String> {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().filter_map(reasoning_in)).join("\n\n"),
        Value::Object(fields) => ["text", "thinking", "reasoning", "content", "summary"]
            .iter()
            .find_map(|name| reasoning_in(fields.get(*name)?))?,
        _ => return None,
    };
    (!text.is_empty()).then_some(text)
}

/// Removes the cache mark of a part, a call or a tool, and says whether it had one. Clients move
/// the mark from turn to turn, so a template that printed it would spoil the prefix.
pub(crate) fn take_cache_mark(marked: &mut Value) -> bool {
    let marks = ["cache_control", "prompt_cache_breakpoint"]
        .map(|name| marked.as_object_mut()?.shift_remove(name));
    marks.iter().flatten().any(|mark| !mark.is_null())
}

fn respell_calls(fields: &mut Map<String, Value>) -> Result<()> {
    if !fields.contains_key("tool_calls")
        && let Some(function) = fields.shift_remove("function_call")
    {
        fields.insert("tool_calls".into(), json!([{"type": "function", "function": function}]));
    }
    let wrong = || {
        Error::input(
            r#"`tool_calls` must look like [{"function": {"name": "…", "arguments": "…"}}]"#,
        )
    };
    let Some(calls) = fields.get_mut("tool_calls") else {
        return Ok(());
    };
    for call in calls.as_array_mut().ok_or_else(wrong)? {
        let call = call.as_object_mut().ok_or_else(wrong)?;
        if !call.get("function").is_some_and(Value::is_object) {
            let function = take_function(call).ok_or_else(wrong)?;
            call.insert("type".into(), "function".into());
            call.insert("function".into(), function);
        }
    }
    Ok(())
}

/// Builds a call's `function` from a custom tool's call, or from a call that has its name and
/// arguments at the top level.
fn take_function(call: &mut Map<String, Value>) -> Option<Value> {
    if let Some(custom) = call.shift_remove("custom").filter(Value::is_object) {
        let name = custom["name"].as_str()?;
        return Some(json!({"name": name, "arguments": {"input": custom["input"]}}));
    }
    let name = call.shift_remove("name").filter(Value::is_string)?;
    let arguments = ["arguments", "args", "input"].iter().find_map(|key| call.shift_remove(*key));
    Some(json!({"name": name, "arguments": arguments}))
}

/// Moves reasoning from the content's parts to `reasoning_content`.
fn lift_reasoning(fields: &mut Map<String, Value>) {
    let Some(Value::Array(parts)) = fields.get_mut("content") else {
        return;
    };
    let is_reasoning = |part: &mut Value| {
        matches!(part["type"].as_str(), Some("thinking" | "reasoning" | "redacted_thinking"))
    };
    let lifted: Value = parts.extract_if(.., is_reasoning).collect();
    if let Some(reasoning) = reasoning_in(&lifted)
        && fields.get("reasoning_content").and_then(reasoning_in).is_none()
    {
        fields.insert("reasoning_content".into(), reasoning.into());
    }
}

/// Adds a `refusal` to the content. The assistant said it, and no template shows that field.
fn show_refusal(fields: &mut Map<String, Value>) {
    let Some(Value::String(refusal)) = fields.get("refusal").cloned() else {
        return;
    };
    match fields.entry("content").or_insert(Value::Null) {
        Value::String(text) if text.contains(&refusal) => {}
        Value::String(text) if !text.is_empty() => *text += &format!("\n\n{refusal}"),
        Value::Array(parts) if parts.iter().any(|part| part["refusal"] == refusal) => {}
        Value::Array(parts) => parts.push(refusal.into()),
        content => *content = refusal.into(),
    }
}

fn respell_result(fields: &mut Map<String, Value>) {
    // Ollama calls the field `tool_name`.
    if let Some(name) = fields.get("tool_name").cloned() {
        fields.entry("name").or_insert(name);
    }
    if let Some(content) = fields.get_mut("content").filter(|content| is_data(content)) {
        *content = content.to_string().into();
    }
}

/// Whether a tool's result is arbitrary JSON, and neither a text nor a list of parts.
pub(crate) fn is_data(result: &Value) -> bool {
    const PARTS: [&str; 9] = [
        "text",
        "refusal",
        "image",
        "audio",
        "video",
        "document",
        "resource",
        "tool_reference",
        "input_",
    ];
    let is_part = |item: &Value| match item["type"].as_str() {
        Some("file") => item["file"].is_object(),
        Some(kind) => PARTS.iter().any(|part| kind.contains(part)),
        None => item.is_string(),
    };
    match result {
        Value::Null | Value::String(_) => false,
        Value::Array(items) => !items.iter().all(is_part),
        _ => true,
    }
}

/// Ollama lists a message's images beside its text, as bare base64.
fn attach_images(fields: &mut Map<String, Value>) -> Result<()> {
    let Some(images) = fields.shift_remove("images") else {
        return Ok(());
    };
    let images: Vec<String> = serde_json::from_value(images)
        .map_err(|_| Error::input("`images` must be a list of images in base64"))?;
    let part = |image: String| {
        // Base64 has no colon or dot, so a string with one is a data URL already, or a file name
        // that will be refused.
        let url =
            if image.contains([':', '.']) { image } else { format!("data:image;base64,{image}") };
        json!({"type": "image", "url": url})
    };
    let mut parts: Vec<Value> = images.into_iter().map(part).collect();
    let content = fields.entry("content").or_insert(Value::Null);
    match content.take() {
        Value::Null => {}
        Value::Array(others) => parts.extend(others),
        text => parts.push(text),
    }
    *content = parts.into();
    Ok(())
}
