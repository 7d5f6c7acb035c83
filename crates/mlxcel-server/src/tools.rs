//! The tools of a chat request, and the calls in its history.

use serde_json::{Map, Value, json};

use crate::error::{ApiError, Result};
use crate::fields::Fields;

#[derive(Default)]
pub(crate) struct Tools {
    /// For the chat template.
    pub offered: Option<Vec<Value>>,
    pub names: Vec<String>,
    /// The schema of a call, if the model must make one.
    pub forced: Option<Value>,
    pub allows_several: bool,
}

impl Tools {
    pub fn take(fields: &mut Fields) -> Result<Self> {
        let offered: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        let name = |tool: &Value| {
            tool["function"]["name"]
                .as_str()
                .filter(|_| tool["type"] == "function")
                .map(String::from)
        };
        let names: Option<Vec<String>> = offered.iter().map(name).collect();
        let names = names.ok_or_else(|| {
            ApiError::invalid("tools", "must each be of type function, with a `function.name`")
        })?;
        let choice = fields.take("tool_choice")?.unwrap_or(json!("auto"));
        let allows_several = fields.take("parallel_tool_calls")?.unwrap_or(true);
        let forced = match choice.as_str() {
            Some("none") => return Ok(Self::default()),
            Some("auto") if offered.is_empty() => return Ok(Self::default()),
            Some("auto") => None,
            Some("required") => Some(call_schema(offered.iter())?),
            _ => Some(call_schema(offered.iter().filter(|tool| name(tool) == name(&choice)))?),
        };
        Ok(Self { offered: Some(offered), names, forced, allows_several })
    }
}

/// One call of any of `tools`, as bare JSON.
fn call_schema<'a>(tools: impl Iterator<Item = &'a Value>) -> Result<Value> {
    let call = |(index, tool): (usize, &Value)| {
        let mut arguments = tool["function"]["parameters"].as_object().cloned().unwrap_or_default();
        arguments.entry("type").or_insert("object".into());
        let mut arguments = Value::from(arguments);
        rebase(&mut arguments, &format!("#/anyOf/{index}/properties/arguments"));
        json!({
            "type": "object",
            "properties": {"name": {"const": tool["function"]["name"]}, "arguments": arguments},
            "required": ["name", "arguments"], "additionalProperties": false,
        })
    };
    match tools.enumerate().map(call).collect::<Vec<_>>() {
        calls if calls.is_empty() => Err(ApiError::invalid(
            "tool_choice",
            "must be none, auto, required with `tools`, or a function among them",
        )),
        calls => Ok(json!({"anyOf": calls})),
    }
}

/// Points a schema's references to itself at `root`, where it now lies within a larger one.
fn rebase(schema: &mut Value, root: &str) {
    if let Some(Value::String(reference)) = schema.get_mut("$ref")
        && let Some(path) = reference.strip_prefix('#')
    {
        *reference = format!("{root}{path}");
    }
    match schema {
        Value::Object(fields) => fields.values_mut().for_each(|value| rebase(value, root)),
        Value::Array(items) => items.iter_mut().for_each(|value| rebase(value, root)),
        _ => {}
    }
}

/// Rewrites a message from OpenAI's conventions to those of chat templates.
pub(crate) fn for_templates(mut message: Map<String, Value>) -> Map<String, Value> {
    // Clients send back every field that a reply can have, and templates test for their presence.
    message.retain(|name, value| !value.is_null() && (name != "tool_calls" || *value != json!([])));
    if message.get("role").is_some_and(|role| role == "developer") {
        message["role"] = "system".into();
    }
    if message.get("role").is_some_and(|role| role == "assistant") {
        message.entry("content").or_insert("".into());
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(parsed) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok()) {
            *arguments = parsed;
        }
    }
    message
}

/// For a template that knows no tools: writes them, their calls and their results into the text of
/// the messages, in the Qwen/Hermes format.
pub(crate) fn spell_out(messages: &mut [Map<String, Value>], tools: &[Value]) {
    let listing: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let mut instructions = Some(format!(
        "You have these tools:\n{listing}To use one, reply with \
         <tool_call>{{\"name\": NAME, \"arguments\": {{...}}}}</tool_call>\n\n"
    ));
    for message in messages {
        let mut before = instructions.take().unwrap_or_default();
        let mut after = String::new();
        for call in message.get("tool_calls").and_then(Value::as_array).into_iter().flatten() {
            after += &format!("<tool_call>{}</tool_call>", call["function"]);
        }
        if message.get("role").is_some_and(|role| role == "tool") {
            message["role"] = "user".into();
            before += "<tool_response>";
            after += "</tool_response>";
        }
        let part = |text: String| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        match message.get_mut("content") {
            Some(Value::String(text)) => *text = format!("{before}{text}{after}"),
            Some(Value::Array(parts)) => {
                parts.splice(..0, part(before));
                parts.extend(part(after));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_of_tool_use_becomes_plain_text() {
        let call = json!({"id": "1", "function": {"name": "add", "arguments": "{\"a\": 1}"}});
        let messages = [
            json!({"role": "developer", "content": "Be brief."}),
            json!({"role": "assistant", "content": null, "tool_calls": [call]}),
            json!({"role": "tool", "content": "2"}),
        ];
        let mut messages =
            messages.map(|message| for_templates(serde_json::from_value(message).unwrap()));
        spell_out(&mut messages, &[json!({"function": {"name": "add"}})]);
        let [system, assistant, result] = messages.map(|message| {
            ["role", "content"].map(|key| message[key].as_str().unwrap().to_owned())
        });
        assert!(
            system[0] == "system"
                && system[1].contains(r#"{"name":"add"}"#)
                && system[1].ends_with("Be brief.")
        );
        assert_eq!(assistant[1], r#"<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>"#);
        assert_eq!(result, ["user", "<tool_response>2</tool_response>"]);
    }
}
