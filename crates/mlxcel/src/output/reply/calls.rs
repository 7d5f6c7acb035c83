//! The formats in which models write tool calls.

use serde_json::{Deserializer, Value, json};

use super::ReplyPart;

pub(super) const TAGGED_CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];
pub(super) const LLAMA: &str = "<|python_tag|>";
pub(super) const MISTRAL: &str = "[TOOL_CALLS]";

/// For text that opens with `<tool_call>`: where the call ends, and the call unless it is broken.
/// `None` while more of it may come.
pub(super) fn tagged(text: &str, has_ended: bool) -> Option<(usize, Option<ReplyPart>)> {
    let [open, close] = TAGGED_CALL;
    let start = text.find(open)? + open.len();
    let parse = |end: usize| serde_json::from_str::<Value>(&text[start..end]);
    for (end, _) in text.match_indices(close) {
        match parse(end) {
            // The tag may be inside one of the call's strings.
            Err(error) if error.is_eof() && error.to_string().contains("a string") => {}
            parsed => return Some((end + close.len(), parsed.ok().as_ref().and_then(call))),
        }
    }
    has_ended.then(|| (text.len(), parse(text.len()).ok().as_ref().and_then(call)))
}

/// The calls that make up all of `text`, in the Llama 3 or the Mistral format.
pub(super) fn closing(text: &str, tools: &[String]) -> Option<Vec<ReplyPart>> {
    let calls = match (text.strip_prefix(MISTRAL), text.strip_prefix(LLAMA)) {
        (Some(rest), _) => mistral(rest)?,
        (_, Some(rest)) => objects(rest)?,
        // With no tag, only a tool's name tells a call from an answer that happens to be JSON.
        _ => objects(text).filter(|calls| {
            calls.iter().all(|call| tools.iter().any(|tool| call["name"] == **tool))
        })?,
    };
    calls.iter().map(call).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}

/// JSON values, perhaps with semicolons between them.
fn objects(mut text: &str) -> Option<Vec<Value>> {
    let mut values = Vec::new();
    while !text.is_empty() {
        let (value, rest) = leading_json(text)?;
        values.push(value);
        text = rest
            .trim_start_matches(|character: char| character == ';' || character.is_whitespace());
    }
    Some(values)
}

/// A JSON list of calls, or `name[ARGS]{…}` for each, with the opening tag between them.
fn mistral(mut text: &str) -> Option<Vec<Value>> {
    if let Ok(list) = serde_json::from_str(text) {
        return Some(list);
    }
    let mut calls = Vec::new();
    loop {
        let (heading, rest) = text.split_once("[ARGS]")?;
        let (arguments, rest) = leading_json(rest)?;
        calls.push(
            json!({"name": heading.split("[CALL_ID]").next()?.trim(), "arguments": arguments}),
        );
        if rest.trim().is_empty() {
            return Some(calls);
        }
        text = rest.trim_start().strip_prefix(MISTRAL)?;
    }
}

fn leading_json(text: &str) -> Option<(Value, &str)> {
    let mut values = Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

fn call(value: &Value) -> Option<ReplyPart> {
    let arguments = match value.get("arguments").or(value.get("parameters")) {
        Some(Value::String(text)) => serde_json::from_str(text).ok()?,
        Some(arguments) => arguments.clone(),
        None => json!({}),
    };
    let name = value["name"].as_str().filter(|name| !name.is_empty())?;
    arguments.is_object().then(|| ReplyPart::ToolCall { name: name.into(), arguments })
}
