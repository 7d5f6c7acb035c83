//! What a tool's schema says of an argument's type.
//!
//! This runs between a model's steps. So it looks only at the keywords that tell one type from
//! another, and gives up on a schema that takes long. Whatever it does not check, it allows.

use std::cell::Cell;
use std::collections::HashSet;
use std::mem::discriminant;

use fancy_regex::RegexBuilder;
use serde_json::{Map, Value};

use crate::json_schema::{COMBINING, STRING_KEYWORDS, is_combined, referred_to};

const MAX_STEPS: usize = 20_000;
const STEPS_PER_PATTERN: usize = 200;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Parameters<'a>(pub &'a Value);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Compare {
    /// A value stands for any of its type.
    Types,
    Values,
}

struct TypeCheck<'a> {
    root: &'a Value,
    compare: Compare,
    steps: Cell<usize>,
}

impl<'a> Parameters<'a> {
    /// Whether the schema allows a call that has `arguments`, and perhaps others.
    pub fn allow(self, arguments: Map<String, Value>, compare: Compare) -> bool {
        TypeCheck { root: self.0, compare, steps: Cell::new(0) }.fits(&arguments.into(), self.0, 0)
    }

    /// The names that the schema gives arguments, in any of its alternatives.
    pub fn names(self) -> HashSet<&'a str> {
        let mut names = HashSet::new();
        let mut followed = HashSet::new();
        let mut schemas = vec![self.0];
        while let Some(schema) = schemas.pop() {
            let properties = schema["properties"].as_object().into_iter().flat_map(Map::keys);
            names.extend(properties.map(String::as_str));
            names.extend(listed(schema, "required").filter_map(Value::as_str));
            schemas.extend(COMBINING.iter().flat_map(|all| listed(schema, all)));
            let is_new = followed.insert(schema["$ref"].as_str());
            schemas.extend(referred_to(schema, self.0).filter(|_| is_new));
        }
        names
    }
}

impl TypeCheck<'_> {
    fn fits(&self, value: &Value, schema: &Value, depth: usize) -> bool {
        if !schema.is_object() || depth > MAX_DEPTH || !self.spend(1) {
            return *schema != false;
        }
        let fits = |schema: &Value| self.fits(value, schema, depth + 1);
        let fits_one = |keyword| schema[keyword].as_array().is_none_or(|all| all.iter().any(fits));
        if value.is_null() && schema["nullable"] == true {
            return true;
        }
        has_type(value, schema)
            && self.is_listed(value, schema)
            && (self.compare == Compare::Types || is_within_bounds(value, schema))
            && self.contents_fit(value, schema, depth + 1)
            && fits_one("anyOf")
            && fits_one("oneOf")
            && listed(schema, "allOf").chain(referred_to(schema, self.root)).all(fits)
            && (fits(&schema["then"]) || fits(&schema["else"]))
    }

    fn is_listed(&self, value: &Value, schema: &Value) -> bool {
        let is_same = |choice: &Value| match (self.compare, choice.as_f64()) {
            (Compare::Types, _) => discriminant(choice) == discriminant(value),
            (Compare::Values, Some(number)) => value.as_f64() == Some(number),
            (Compare::Values, None) => choice == value,
        };
        schema.get("const").is_none_or(is_same)
            && schema["enum"].as_array().is_none_or(|choices| choices.iter().any(is_same))
    }

    fn contents_fit(&self, value: &Value, schema: &Value, depth: usize) -> bool {
        match value {
            Value::Array(items) if schema.get("prefixItems").is_none() => {
                items.iter().all(|item| self.fits(item, &schema["items"], depth))
            }
            Value::Object(members) => members.iter().all(|(key, member)| {
                self.schemas_of(key, schema)
                    .into_iter()
                    .all(|schema| self.fits(member, schema, depth))
            }),
            _ => true,
        }
    }

    fn schemas_of<'a>(&self, key: &str, object: &'a Value) -> Vec<&'a Value> {
        let by_pattern = (object["patternProperties"].as_object().into_iter().flatten())
            .filter(|(pattern, _)| self.spend(STEPS_PER_PATTERN) && is_match(pattern, key))
            .map(|(_, schema)| schema);
        let schemas = Vec::from_iter(object["properties"].get(key).into_iter().chain(by_pattern));
        let unevaluated = object.get("unevaluatedProperties").filter(|_| !is_combined(object));
        match schemas.is_empty() {
            true => Vec::from_iter(object.get("additionalProperties").or(unevaluated)),
            false => schemas,
        }
    }

    fn spend(&self, steps: usize) -> bool {
        self.steps.set(self.steps.get() + steps);
        self.steps.get() <= MAX_STEPS
    }
}

fn has_type(value: &Value, schema: &Value) -> bool {
    let is = |name: &str| match name.to_ascii_lowercase().as_str() {
        "string" | "str" => value.is_string(),
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "number" => value.is_number(),
        "boolean" => value.is_boolean(),
        "null" => value.is_null(),
        "array" => value.is_array(),
        "object" => value.is_object(),
        _ => true,
    };
    match &schema["type"] {
        Value::String(name) => is(name),
        Value::Array(names) => names.iter().filter_map(Value::as_str).any(is),
        // With no `type`, a limit on characters shows that a string is meant.
        _ => value.is_string() || STRING_KEYWORDS.iter().all(|name| schema.get(name).is_none()),
    }
}

fn is_within_bounds(value: &Value, schema: &Value) -> bool {
    let Some(number) = value.as_f64() else {
        return true;
    };
    let bound = |keyword: &str| schema[keyword].as_f64();
    bound("minimum").is_none_or(|least| number >= least)
        && bound("maximum").is_none_or(|most| number <= most)
        && bound("exclusiveMinimum").is_none_or(|below| number > below)
        && bound("exclusiveMaximum").is_none_or(|above| number < above)
        && schema["multipleOf"].as_u64().is_none_or(|step| number % step as f64 == 0.0)
}

fn is_match(pattern: &str, key: &str) -> bool {
    let mut builder = RegexBuilder::new(pattern);
    builder.backtrack_limit(10_000).delegate_size_limit(1 << 20);
    pattern.len() < 1024 && builder.build().and_then(|regex| regex.is_match(key)).unwrap_or(false)
}

fn listed<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    schema[keyword].as_array().into_iter().flatten()
}
