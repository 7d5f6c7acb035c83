//! Splits a schema into alternatives that each have one type or one value.

use mlxcel_base::{Error, Result};
use serde_json::{Map, Value, json};

use super::shape::Schema;
use crate::json_schema::{STRING_KEYWORDS, is_annotation, resolve};

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
/// Keywords that limit no value, though they are not annotations.
const STRUCTURAL: [&str; 3] = ["$defs", "$schema", "definitions"];
/// A limit on the work, since combinations multiply and a `$ref` may lead back to itself.
const MAX_STEPS: usize = 10_000;

pub(super) type Keywords = Map<String, Value>;

pub(super) enum Branch {
    Constant(Value),
    Typed(String, Keywords),
}

/// The alternatives of `part`, which is the subschema of `schema` at the JSON pointer `place`.
pub(super) fn branches(schema: &Schema, part: &Value, place: &str) -> Result<Vec<Branch>> {
    let mut found = Vec::new();
    // Each open alternative has the keywords that are settled, and the schemas that it must still
    // be merged with.
    let mut open = vec![(Keywords::new(), vec![part.clone()])];
    for _ in 0..MAX_STEPS {
        let Some((mut settled, mut pending)) = open.pop() else {
            return Ok(found);
        };
        let mut next = match pending.pop() {
            Some(Value::Object(keywords)) => keywords,
            Some(Value::Bool(false)) => continue,
            Some(_) => Keywords::new(),
            None => {
                found.extend(by_type(settled));
                continue;
            }
        };
        if let Some(choices) = next.shift_remove("anyOf").or_else(|| next.shift_remove("oneOf")) {
            pending.push(next.into());
            for choice in choices.as_array().into_iter().flatten().rev() {
                open.push((settled.clone(), [&pending[..], std::slice::from_ref(choice)].concat()));
            }
            continue;
        }
        if let Some(Value::Array(all)) = next.shift_remove("allOf") {
            pending.extend(all.into_iter().rev());
        }
        if let Some(Value::String(reference)) = next.shift_remove("$ref") {
            let Some(Value::Object(target)) = resolve(&reference, &schema.root) else {
                return Err(schema.cannot_enforce("$ref", place));
            };
            pending.push(without_annotations(target).into());
        }
        for (keyword, value) in without_annotations(&next) {
            if !merge(&mut settled, &keyword, value) && schema.is_strict {
                return Err(schema.cannot_enforce(&keyword, place));
            }
        }
        open.push((settled, pending));
    }
    Err(Error::input(format!("{} has too many alternatives at #{place}", schema.title)))
}

fn without_annotations(keywords: &Keywords) -> Keywords {
    let limiting = keywords
        .iter()
        .filter(|(keyword, _)| !is_annotation(keyword) && !STRUCTURAL.contains(&keyword.as_str()));
    limiting.map(|(keyword, value)| (keyword.clone(), value.clone())).collect()
}

/// Adds a keyword to `settled`. Returns false if the keyword is there with another value that
/// cannot be merged.
fn merge(settled: &mut Keywords, keyword: &str, value: Value) -> bool {
    let value = match value {
        Value::String(name) if keyword == "type" => json!([name]),
        value => value,
    };
    match (keyword, settled.entry(keyword).or_insert_with(|| value.clone()), value) {
        (_, old, new) if *old == new => {}
        ("type" | "enum", Value::Array(old), Value::Array(new)) => {
            old.retain(|item| new.contains(item))
        }
        ("required", Value::Array(old), Value::Array(new)) => old.extend(new),
        ("properties", Value::Object(old), Value::Object(new)) => {
            for (name, new) in new {
                let both = old.get(&name).map_or(new.clone(), |old| json!({"allOf": [old, new]}));
                old.insert(name, both);
            }
        }
        _ => return false,
    }
    true
}

fn by_type(keywords: Keywords) -> Vec<Branch> {
    if let Some(value) = keywords.get("const") {
        return vec![Branch::Constant(value.clone())];
    }
    if let Some(Value::Array(values)) = keywords.get("enum") {
        return values.iter().cloned().map(Branch::Constant).collect();
    }
    let names = match keywords.get("type") {
        Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
        _ if keywords.contains_key("properties") => vec!["object"],
        _ if keywords.contains_key("items") => vec!["array"],
        _ if STRING_KEYWORDS.iter().any(|name| keywords.contains_key(*name)) => vec!["string"],
        _ => TYPES.to_vec(),
    };
    let branches_of = |name: &str| match name {
        "boolean" => vec![Branch::Constant(true.into()), Branch::Constant(false.into())],
        "null" => vec![Branch::Constant(Value::Null)],
        _ => {
            let mut keywords = keywords.clone();
            keywords.insert("type".into(), name.into());
            vec![Branch::Typed(name.into(), keywords)]
        }
    };
    names.into_iter().flat_map(branches_of).collect()
}
