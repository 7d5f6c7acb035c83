//! The tools of a chat request.

use serde_json::{Value, json};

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
