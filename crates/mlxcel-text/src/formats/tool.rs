//! A tool that a model is offered.

use serde_json::Value;

/// A function that a model may call.
#[derive(Clone, Debug)]
pub struct Tool {
    /// The name that a call gives.
    pub name: String,
    /// The JSON schema of the arguments, or null.
    pub parameters: Value,
    /// Whether a grammar holds every call to `parameters`.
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
}
