//! A JSON schema, bare or as OpenAI's API wraps it.

use std::path::Path;

use anyhow::{Context, Result};
use mlxcel_base::read_text;
use mlxcel_server::request::{is_typo_of, unwrap_schema};
use mlxcel_text::json_schema::{keywords, unknown_words};
use serde_json::Value;

use super::json;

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
    schema_warnings(&schema).iter().for_each(|doubt| tracing::warn!("{doubt}"));
    Ok(schema)
}

/// A warning for each word in `schema` that constrains nothing.
pub fn schema_warnings(schema: &Value) -> Vec<String> {
    let doubt = |word: &str| {
        let hint = match keywords().find(|keyword| is_typo_of(word, keyword)) {
            Some(keyword) => format!("is `{keyword}` meant?"),
            None => "an object's fields go under `properties`".into(),
        };
        format!("`{word}` is not a keyword of JSON Schema, and constrains nothing; {hint}")
    };
    unknown_words(schema).into_iter().map(doubt).collect()
}
