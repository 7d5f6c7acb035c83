//! Rewrites the keywords that llguidance lacks in terms of those that it has, and finds the ones
//! that cannot be rewritten.

use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use mlxcel_base::Result;
use serde_json::{Map, Value, json};

use super::limits::optional_properties;
use super::patterns::{loosened, search_pattern};
use super::shape::Schema;
use super::strings::is_known_format;
use crate::json_schema::{NAMING, NESTING, is_annotation, referred_to};

const UNENFORCEABLE: [&str; 12] = [
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "not",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];
/// Keywords whose schemas llguidance never reads.
const IGNORED: [&str; 3] = ["then", "else", "contentSchema"];
/// `uniqueItems` is enforced by listing every allowed array, if there are at most this many.
const MAX_LISTS: usize = 2000;
/// The most optional properties that `minProperties` and `maxProperties` work with. llguidance
/// writes the object once for each.
const MAX_COUNTED_PROPERTIES: usize = 64;

/// A keyword, and the JSON pointer to the schema that has it.
type Finding = (&'static str, String);

#[derive(Default)]
struct Findings {
    unenforceable: Vec<Finding>,
    one_of_places: Vec<String>,
}

/// Rewrites `schema` for llguidance. A keyword that cannot be enforced is removed, or refused if
/// the schema is strict.
pub(super) fn restate(schema: &mut Schema) -> Result<()> {
    let mut findings = Findings::default();
    remove_annotations(&mut schema.root);
    let original = schema.root.clone();
    visit(&mut schema.root, &original, &mut String::new(), &mut findings);
    if !schema.is_strict {
        return Ok(());
    }
    if let Some((keyword, place)) = findings.unenforceable.first() {
        return Err(schema.cannot_enforce(keyword, place));
    }
    if !findings.one_of_places.is_empty() && has_overlapping_choices(&schema.root) {
        findings.one_of_places.truncate(4);
        return Err(schema.cannot_enforce("oneOf", &findings.one_of_places.join(" or #")));
    }
    Ok(())
}

/// Removes annotations. They only take room, and a validator refuses a schema whose annotations
/// have the wrong type.
pub(super) fn remove_annotations(schema: &mut Value) {
    if let Value::Object(fields) = schema {
        fields.retain(|keyword, _| !is_annotation(keyword));
        children(fields).into_iter().for_each(|(_, child)| remove_annotations(child));
    }
}

fn has_overlapping_choices(schema: &Value) -> bool {
    let builder = GrammarBuilder::new(None, ParserLimits::default());
    let outcome = JsonCompileOptions::default().json_to_llg(builder, schema.clone());
    outcome.is_err_and(|error| error.to_string().contains("oneOf"))
}

fn visit(schema: &mut Value, root: &Value, place: &mut String, findings: &mut Findings) {
    let Value::Object(fields) = schema else {
        return;
    };
    restate_unique_items(fields, root);
    restate_property_names(fields, root);
    // A discriminator keeps the choices apart, which llguidance cannot see through references.
    if fields.contains_key("discriminator")
        && !fields.contains_key("anyOf")
        && let Some(choices) = fields.shift_remove("oneOf")
    {
        fields.insert("anyOf".into(), choices);
    }
    findings.one_of_places.extend(fields.contains_key("oneOf").then(|| place.clone()));
    for keyword in unenforceable_in(fields) {
        let value = fields.shift_remove(keyword).unwrap_or_default();
        match keyword {
            "pattern" => fields.extend(
                value.as_str().and_then(loosened).map(|looser| (keyword.into(), looser.into())),
            ),
            // Without the patterns, `additionalProperties` would apply to the keys that they
            // matched.
            "patternProperties" => _ = fields.shift_remove("additionalProperties"),
            _ => {}
        }
        findings.unenforceable.push((keyword, place.clone()));
    }
    for (step, child) in children(fields) {
        let length = place.len();
        *place += &step;
        visit(child, root, place, findings);
        place.truncate(length);
    }
}

/// The subschemas that a grammar follows, each with its JSON pointer from this schema.
fn children(fields: &mut Map<String, Value>) -> Vec<(String, &mut Value)> {
    let mut children = Vec::new();
    for (keyword, value) in fields {
        if UNENFORCEABLE.contains(&keyword.as_str()) || IGNORED.contains(&keyword.as_str()) {
            continue;
        }
        if NAMING.contains(&keyword.as_str()) {
            let named = value.as_object_mut().into_iter().flatten();
            children.extend(named.map(|(name, child)| (format!("/{keyword}/{name}"), child)));
            continue;
        }
        match value {
            _ if !NESTING.contains(&keyword.as_str()) => {}
            Value::Array(listed) => {
                let listed = listed.iter_mut().enumerate();
                children
                    .extend(listed.map(|(index, child)| (format!("/{keyword}/{index}"), child)));
            }
            child => children.push((format!("/{keyword}"), child)),
        }
    }
    children
}

/// The keywords among `fields` that a grammar may enforce only in part, or not at all.
pub(super) fn loose_in(fields: &Map<String, Value>) -> impl Iterator<Item = &'static str> {
    let partly = ["maxProperties", "minProperties", "oneOf"];
    unenforceable_in(fields)
        .into_iter()
        .chain(partly.into_iter().filter(|name| fields.contains_key(*name)))
}

fn unenforceable_in(fields: &Map<String, Value>) -> Vec<&'static str> {
    let text = |keyword: &str| fields.get(keyword).and_then(Value::as_str);
    let may_be_string = text("type").is_none_or(|name| name == "string");
    let mut found: Vec<_> =
        UNENFORCEABLE.into_iter().filter(|name| fields.contains_key(*name)).collect();
    if may_be_string && text("format").is_some_and(|format| !is_known_format(format)) {
        found.push("format");
    }
    found.extend(
        ["const", "enum"].into_iter().filter(|name| fields.get(*name).is_some_and(has_long_number)),
    );
    // A grammar cannot follow some patterns, such as one that looks ahead.
    if text("pattern").is_some_and(|pattern| search_pattern(pattern).is_none()) {
        found.push("pattern");
    }
    let mut key_patterns =
        fields.get("patternProperties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    if key_patterns.any(|pattern| search_pattern(pattern).is_none()) {
        found.push("patternProperties");
    }
    // llguidance can count only up to one optional property.
    let optional = optional_properties(fields);
    let required = fields.get("required").and_then(Value::as_array).map_or(0, Vec::len) as u64;
    let is_too_high = |count: u64| optional > MAX_COUNTED_PROPERTIES || count > required + 1;
    let is_uncountable = |name: &&str| {
        optional > 0 && fields.get(*name).and_then(Value::as_u64).is_some_and(is_too_high)
    };
    found.extend(["maxProperties", "minProperties"].into_iter().filter(is_uncountable));
    found
}

/// Whether `value` has a number beyond a float's exact range. llguidance holds every number as a
/// float, and would write such an id with other digits.
fn has_long_number(value: &Value) -> bool {
    const EXACT_BELOW: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Array(items) => items.iter().any(has_long_number),
        Value::Object(members) => members.values().any(has_long_number),
        other => other.as_f64().is_some_and(|number| number.abs() >= EXACT_BELOW),
    }
}

fn restate_unique_items(fields: &mut Map<String, Value>, root: &Value) {
    let Some(is_unique) = fields.get("uniqueItems").map(|value| value != false) else {
        return;
    };
    let count =
        |keyword: &str| fields.get(keyword).and_then(Value::as_u64).map(|count| count as usize);
    let longest = count("maxItems").unwrap_or(usize::MAX);
    if is_unique && longest > 1 {
        let is_plain = fields.get("type").is_some_and(|name| name == "array")
            && !["enum", "prefixItems"].iter().any(|keyword| fields.contains_key(*keyword));
        let choices =
            fields.get("items").filter(|_| is_plain).and_then(|items| choices_of(items, root));
        let Some(mut lists) = choices.and_then(|choices| lists_without_repeats(&choices, longest))
        else {
            return;
        };
        lists.retain(|list| list.len() >= count("minItems").unwrap_or(0));
        fields.insert("enum".into(), lists.into());
    }
    fields.shift_remove("uniqueItems");
}

fn lists_without_repeats(choices: &[Value], longest: usize) -> Option<Vec<Vec<Value>>> {
    let mut lists: Vec<Vec<Value>> = vec![Vec::new()];
    let mut next = 0;
    while let Some(list) = lists.get(next).filter(|list| list.len() < longest).cloned() {
        next += 1;
        for choice in choices.iter().filter(|choice| !list.contains(choice)) {
            lists.push([&list[..], std::slice::from_ref(choice)].concat());
            if lists.len() > MAX_LISTS {
                return None;
            }
        }
    }
    Some(lists)
}

fn restate_property_names(fields: &mut Map<String, Value>, root: &Value) {
    let Some(names) = fields.get("propertyNames").map(|names| resolved(names, root)) else {
        return;
    };
    let limits_nothing =
        |keyword: &&String| ["type", "title", "description"].contains(&keyword.as_str());
    let keywords = names.as_object().into_iter().flat_map(Map::keys);
    let limits: Vec<&str> =
        keywords.filter(|keyword| !limits_nothing(keyword)).map(String::as_str).collect();
    let is_map =
        !["properties", "patternProperties"].iter().any(|keyword| fields.contains_key(*keyword));
    let values = fields.get("additionalProperties").cloned().unwrap_or(true.into());
    let (keyword, keys) = match limits[..] {
        [] if *names != false => ("", Vec::new()),
        ["enum" | "const"] if is_map => ("properties", choices_of(names, root).unwrap_or_default()),
        ["pattern"] if is_map => ("patternProperties", vec![names["pattern"].clone()]),
        _ => return,
    };
    if !keyword.is_empty() {
        let entries = keys.iter().filter_map(Value::as_str).map(|key| (key, values.clone()));
        fields.insert(keyword.into(), entries.collect());
        fields.insert("additionalProperties".into(), false.into());
    }
    fields.shift_remove("propertyNames");
}

/// All the values that fit `schema`, if it lists them.
fn choices_of(schema: &Value, root: &Value) -> Option<Vec<Value>> {
    let schema = resolved(schema, root);
    (schema["enum"].as_array().cloned())
        .or_else(|| Some(vec![schema.get("const")?.clone()]))
        .or_else(|| (schema["type"] == "boolean").then(|| vec![json!(false), json!(true)]))
}

fn resolved<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    referred_to(schema, root).unwrap_or(schema)
}
