//! Structured outputs: the parameters that hold an answer to a JSON schema or a pattern.

use mlxcel::GenerateOptions;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::error::{ApiError, Result};

const STRUCTURED: &str = "structured_outputs";
/// Each member of vLLM's `structured_outputs`, and its older names at the top of a request.
const SPELLINGS: [(&str, &[&str]); 3] = [
    ("json", &["json_schema", "guided_json"]),
    ("regex", &["regex", "guided_regex"]),
    ("choice", &["guided_choice"]),
];

/// Takes OpenAI's `response_format`.
pub(crate) fn take_format(fields: &mut Fields, options: &mut GenerateOptions) -> Result<()> {
    const NAME: &str = "response_format";
    let Some(format) = fields.take::<Value>(NAME)? else {
        return Ok(());
    };
    if !fields.is_lenient() || format["type"] == "text" {
        return set_format(options, NAME, Some(format));
    }
    // In a file the schema may be bare, and is strict unless it says otherwise, as `--json-schema` is.
    options.best_effort_schema = format.get("json_schema").unwrap_or(&format)["strict"] == false;
    options.json_schema = Some(unwrap_schema(format));
    Ok(())
}

/// Applies `format`, the value of the parameter `name`. Chat completions nest its schema one level
/// deeper than the other APIs.
pub(crate) fn set_format(
    options: &mut GenerateOptions,
    name: &str,
    format: Option<Value>,
) -> Result<()> {
    let Some(format) = format.filter(|format| !format.is_null()) else {
        return Ok(());
    };
    let described = format.get("json_schema").unwrap_or(&format);
    let schema = described.get("schema").filter(|schema| !schema.is_null());
    options.best_effort_schema = described["strict"] != true;
    options.json_schema = match (format["type"].as_str(), schema) {
        (Some("text"), _) => None,
        (Some("json_object" | "json_schema"), Some(schema)) => Some(schema.clone()),
        (Some("json_object" | "json_schema"), None) => Some(json!({"type": "object"})),
        _ => {
            return Err(ApiError::invalid(
                name,
                "must be of type text, json_object or json_schema",
            ));
        }
    };
    Ok(())
}

/// The schema itself, which may be bare or wrapped as in OpenAI's API.
pub fn unwrap_schema(mut schema: Value) -> Value {
    for wrapped in ["response_format", "json_schema", "schema"] {
        if schema[wrapped].is_object() && schema.get("properties").is_none() {
            schema = schema[wrapped].take();
        }
    }
    if schema["type"] == "json_object" {
        schema["type"] = "object".into();
    }
    schema
}

/// Takes vLLM's `structured_outputs`, under any of its names.
pub(super) fn take_structure(fields: &mut Fields, options: &mut GenerateOptions) -> Result<()> {
    let members: serde_json::Map<_, _> = fields.take(STRUCTURED)?.unwrap_or_default();
    let mut stated = Vec::from_iter(members.into_iter().map(|member| (STRUCTURED, member)));
    for (kind, names) in SPELLINGS {
        for &name in names {
            stated.extend(fields.take(name)?.map(|value| (name, (kind.into(), value))));
        }
    }
    stated.retain(|(_, (_, value))| !value.is_null() && *value != false);
    for (name, (kind, value)) in stated {
        if options.json_schema.is_some() || options.regex.is_some() {
            let complaint = "cannot be combined with a JSON format or another pattern";
            return Err(ApiError::invalid(name, complaint));
        }
        let wrong = |error| ApiError::invalid(name, format!("is wrong: {error}"));
        match (kind.as_str(), value) {
            ("regex", pattern) => {
                options.regex = Some(serde_json::from_value(pattern).map_err(wrong)?)
            }
            ("choice", texts) => {
                let texts: Vec<String> = serde_json::from_value(texts).map_err(wrong)?;
                if texts.is_empty() {
                    return Err(ApiError::invalid(name, "has no choices"));
                }
                let escaped = texts.iter().map(|text| regex_syntax::escape(text));
                options.regex = Some(Vec::from_iter(escaped).join("|"));
            }
            ("json", Value::String(text)) => {
                fields.count_embedded(&text)?;
                let schema = serde_json::from_str(&text).map_err(wrong)?;
                options.json_schema = Some(unwrap_schema(schema));
            }
            ("json", schema) => options.json_schema = Some(unwrap_schema(schema)),
            ("json_object", Value::Bool(true)) => {
                options.json_schema = Some(json!({"type": "object"}))
            }
            (kind, _) => {
                let complaint = format!(
                    "has `{kind}`, but can have `regex`, `choice`, `json` or `json_object`"
                );
                return Err(ApiError::invalid(name, complaint));
            }
        }
    }
    Ok(())
}
