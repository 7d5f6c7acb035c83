//! Plainer descriptions of tools, for a template that fails on those that a client wrote.

use serde_json::{Map, Value, json};

use crate::json_schema::COMBINING;

/// The steps, from the smallest change to the largest. Each expects a tool that has been through
/// the earlier steps.
pub(crate) const SIMPLIFICATIONS: [fn(&mut Value); 3] = [complete, give_types, flatten];

/// Puts a bare function, or Anthropic's description of one, in OpenAI's form.
pub(super) fn wrap(tool: &mut Value) {
    if !tool.is_object() {
        return;
    }
    if !tool["function"].is_object() {
        let mut function = tool.take();
        function.as_object_mut().map(|fields| fields.shift_remove("type"));
        *tool = json!({"type": "function", "function": function});
    }
    tool["type"] = "function".into();
    let function = &mut tool["function"];
    if !function["parameters"].is_object()
        && let Some(schema) =
            function.as_object_mut().and_then(|all| all.shift_remove("input_schema"))
    {
        function["parameters"] = schema;
    }
}

/// Adds what OpenAI's API lets a tool leave out.
fn complete(tool: &mut Value) {
    wrap(tool);
    let Some(function) = tool.get_mut("function") else {
        return;
    };
    if !function["description"].is_string() {
        function["description"] = "".into();
    }
    if !function["parameters"].is_object() {
        function["parameters"] = json!({});
    }
    let parameters = &mut function["parameters"];
    for (name, default) in
        [("type", json!("object")), ("properties", json!({})), ("required", json!([]))]
    {
        if parameters[name].is_null() {
            parameters[name] = default;
        }
    }
}

/// Gives every property a single `type` and a `description`. Keywords that have to be removed go
/// into the description as JSON.
fn give_types(tool: &mut Value) {
    if let Some(parameters) = tool.pointer_mut("/function/parameters") {
        type_members(parameters);
    }
}

fn type_members(schema: &mut Value) {
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    properties.into_iter().flat_map(Map::values_mut).for_each(give_type);
    schema.get_mut("items").into_iter().for_each(give_type);
}

fn give_type(schema: &mut Value) {
    let kind = main_type(schema);
    let mut fields = take_fields(schema);
    let mut displaced = Map::new();
    fields.retain(|name, value| {
        let stays = match name.as_str() {
            "type" | "default" => value.is_string(),
            "items" | "properties" => value.is_object(),
            name => !COMBINING.contains(&name),
        };
        if !stays {
            displaced.insert(name.clone(), value.take());
        }
        stays
    });
    let description = describe(fields.shift_remove("description"), displaced);
    fields.insert("type".into(), kind.into());
    fields.insert("description".into(), description);
    if kind == "array" {
        fields.entry("items").or_insert(json!({}));
    }
    *schema = fields.into();
    type_members(schema);
}

/// Leaves each parameter a plain type, with the rest of its schema in its description.
fn flatten(tool: &mut Value) {
    let properties = tool.pointer_mut("/function/parameters/properties");
    for schema in properties.and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut) {
        let kind = main_type(schema);
        let mut fields = take_fields(schema);
        let description = fields.shift_remove("description");
        let kind = if matches!(kind, "array" | "object") {
            "string"
        } else {
            fields.shift_remove("type");
            kind
        };
        *schema = json!({"type": kind, "description": describe(description, fields)});
    }
}

/// Takes a schema's keywords. The schema `true` has none.
fn take_fields(schema: &mut Value) -> Map<String, Value> {
    schema.as_object_mut().map(std::mem::take).unwrap_or_default()
}

fn describe(description: Option<Value>, rest: Map<String, Value>) -> Value {
    let description = description.as_ref().and_then(Value::as_str).unwrap_or_default();
    if rest.is_empty() {
        return description.into();
    }
    format!("{description} {}", Value::from(rest)).trim_start().into()
}

/// The first type that `schema` allows, apart from null.
fn main_type(schema: &Value) -> &'static str {
    const TYPES: [&str; 6] = ["string", "integer", "number", "boolean", "array", "object"];
    let listed = |value: &'_ Value| value.as_array().cloned().unwrap_or_default();
    let branches = COMBINING.iter().filter_map(|name| schema[name].as_array());
    let mut named = [schema].into_iter().chain(branches.flatten()).flat_map(|schema| {
        let implied = ["$ref", "properties"].iter().any(|name| schema.get(name).is_some());
        let declared = [schema["type"].clone()].into_iter().chain(listed(&schema["type"]));
        declared.chain(implied.then(|| "object".into()))
    });
    named.find_map(|name| TYPES.into_iter().find(|kind| name == *kind)).unwrap_or("string")
}
