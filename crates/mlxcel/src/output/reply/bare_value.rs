//! What an argument that is written as bare text stands for, by its tool's schema.

use std::collections::HashSet;

use serde_json::Value;

use super::literal::whole_value;
use crate::markup::PYTHON;

const WORDS: [&str; 6] = ["true", "false", "null", "True", "False", "None"];

/// The types other than a string that an argument may have. Whatever is none of them is a string.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Types {
    number: bool,
    boolean: bool,
    null: bool,
    array: bool,
    object: bool,
}

impl Types {
    const ALL: Self = Self { number: true, boolean: true, null: true, array: true, object: true };

    /// An argument that may not be a string, or that `parameters` leave out, is what it looks like.
    pub fn of(key: &str, parameters: &Value) -> Self {
        let objects = alternatives(vec![parameters], parameters);
        let schemas = objects.iter().filter_map(|object| object["properties"].get(key)).collect();
        let mut names = HashSet::new();
        for schema in alternatives(schemas, parameters) {
            let listed = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
            names.extend(listed("type").chain([&schema["type"]]).filter_map(Value::as_str));
            names.extend(
                listed("enum").chain(schema.get("const")).map(|value| -> &str { type_name(value) }),
            );
            names.extend((schema["nullable"] == true).then_some("null"));
        }
        let has = |name: &str| names.iter().any(|own| own.eq_ignore_ascii_case(name));
        if !has("string") {
            return Self::ALL;
        }
        Self {
            number: has("number") || has("integer"),
            boolean: has("boolean"),
            null: has("null"),
            array: has("array"),
            object: has("object"),
        }
    }

    /// Whether text that begins so may still turn out to be one of these types.
    pub fn may_fit(self, beginning: &str) -> bool {
        match beginning.chars().next() {
            None => self.number || self.boolean || self.null || self.array || self.object,
            Some('[') => self.array,
            Some('{') => self.object,
            Some('-' | '0'..='9') => self.number,
            Some(_) => WORDS.iter().any(|word| {
                let is_allowed =
                    if word.starts_with(['n', 'N']) { self.null } else { self.boolean };
                is_allowed && (word.starts_with(beginning) || beginning.starts_with(word))
            }),
        }
    }

    /// The JSON of `text`. Templates write lists and truth values as Python does, or as JSON.
    pub fn json_of(self, text: &str) -> String {
        let typed = self.may_fit(text.trim_start()).then(|| whole_value(text, &PYTHON));
        typed.flatten().unwrap_or_else(|| Value::from(text).to_string())
    }
}

/// `schemas`, and all those that they combine or refer to.
fn alternatives<'a>(mut schemas: Vec<&'a Value>, root: &'a Value) -> Vec<&'a Value> {
    let mut followed = HashSet::new();
    let mut next = 0;
    while let Some(&schema) = schemas.get(next) {
        next += 1;
        for keyword in ["anyOf", "oneOf", "allOf"] {
            schemas.extend(schema[keyword].as_array().into_iter().flatten());
        }
        let reference = schema["$ref"].as_str().filter(|reference| followed.insert(*reference));
        schemas.extend(reference.and_then(|reference| root.pointer(reference.strip_prefix('#')?)));
    }
    schemas
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
