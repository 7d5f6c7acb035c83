//! A tool that a model is offered.

use serde_json::Value;

/// In a schema without a type, these say that a string is meant.
pub(crate) const STRING_KEYWORDS: [&str; 3] = ["maxLength", "minLength", "pattern"];

#[derive(Clone, Debug)]
pub(crate) struct Tool {
    pub name: String,
    /// A JSON schema, or null.
    pub parameters: Value,
    pub is_strict: bool,
}

impl Tool {
    /// Reads OpenAI's description of a function, with its wrapper or without.
    pub fn read(description: &Value) -> Option<Self> {
        let function = description.get("function").unwrap_or(description);
        Some(Self {
            name: function["name"].as_str()?.to_owned(),
            parameters: function["parameters"].clone(),
            is_strict: function["strict"] == true,
        })
    }

    pub fn named(name: String) -> Self {
        Self { name, parameters: Value::Null, is_strict: false }
    }
}
