//! A JSON schema, bare or as OpenAI's API wraps it.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use mlxcel::tools::read_text;
use mlxcel_server::request::{is_near_miss, unwrap_schema};
use serde_json::Value;

use super::json;

/// Keywords whose values are schemas, or lists of them.
const NESTING: [&str; 16] = [
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "then",
    "else",
    "contentSchema",
];
/// Keywords whose values are objects with a schema for each name.
const NAMING: [&str; 5] =
    ["properties", "patternProperties", "dependentSchemas", "$defs", "definitions"];
const OTHERS: &str = "type enum const required format pattern minLength maxLength minimum maximum \
    exclusiveMinimum exclusiveMaximum multipleOf minItems maxItems uniqueItems minContains maxContains \
    minProperties maxProperties dependentRequired dependencies title description default examples \
    example deprecated readOnly writeOnly contentEncoding contentMediaType discriminator id";

/// `source` is a file's name, or else the JSON itself.
pub fn read_schema(source: &Path) -> Result<Value> {
    let inline =
        source.to_str().filter(|text| text.trim_start().starts_with('{') && !source.exists());
    let schema = match inline {
        Some(text) => json::parse(text).context("the schema is not JSON")?,
        None => json::parse(&read_text(source)?)
            .with_context(|| format!("{} is not JSON", source.display()))?,
    };
    let schema = unwrap_schema(schema);
    doubts_about(&schema).iter().for_each(|doubt| tracing::warn!("{doubt}"));
    Ok(schema)
}

/// A warning for each word in `schema` that constrains nothing.
pub fn doubts_about(schema: &Value) -> Vec<String> {
    let mut unknown = BTreeSet::new();
    find_unknown(schema, &mut unknown);
    let doubt = |word: &str| {
        let hint = match keywords().find(|keyword| is_near_miss(word, keyword)) {
            Some(keyword) => format!("is `{keyword}` meant?"),
            None => "an object's fields go under `properties`".into(),
        };
        format!("`{word}` is not a keyword of JSON Schema, and constrains nothing; {hint}")
    };
    unknown.into_iter().map(doubt).collect()
}

fn keywords() -> impl Iterator<Item = &'static str> {
    NESTING.into_iter().chain(NAMING).chain(OTHERS.split_whitespace())
}

fn find_unknown<'a>(schema: &'a Value, unknown: &mut BTreeSet<&'a str>) {
    for item in schema.as_array().into_iter().flatten() {
        find_unknown(item, unknown);
    }
    for (word, value) in schema.as_object().into_iter().flatten() {
        let word = word.as_str();
        if NESTING.contains(&word) {
            find_unknown(value, unknown);
        } else if NAMING.contains(&word) {
            value.as_object().into_iter().flatten().for_each(|(_, own)| find_unknown(own, unknown));
        } else if !word.starts_with('$')
            && !word.starts_with("x-")
            && keywords().all(|known| known != word)
        {
            unknown.insert(word);
        }
    }
}
