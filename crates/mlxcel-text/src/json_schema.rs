//! JSON Schema's keywords, for the grammar, the reply parser and the command line's warnings.

use std::collections::BTreeSet;

use serde_json::Value;

/// Keywords whose values are schemas, or lists of them.
pub(crate) const NESTING: [&str; 16] = [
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
pub(crate) const NAMING: [&str; 5] =
    ["properties", "patternProperties", "dependentSchemas", "$defs", "definitions"];
/// Keywords that limit a value, and hold no schema that matters here.
const ASSERTIONS: &str = "type enum const required format pattern minLength maxLength minimum maximum \
    exclusiveMinimum exclusiveMaximum multipleOf minItems maxItems uniqueItems minContains maxContains \
    minProperties maxProperties dependentRequired dependencies";
/// Keywords that only describe a value, and that generators of schemas write most.
const ANNOTATIONS: [&str; 4] = ["title", "description", "default", "examples"];
/// Rarer annotations, OpenAPI's among them.
const OTHERS: &str =
    "example deprecated readOnly writeOnly contentEncoding contentMediaType discriminator id";

/// Keywords that combine a list of schemas.
pub(crate) const COMBINING: [&str; 3] = ["anyOf", "oneOf", "allOf"];
/// In a schema without a type, these keywords say that a string is meant.
pub(crate) const STRING_KEYWORDS: [&str; 3] = ["maxLength", "minLength", "pattern"];

/// Every keyword, apart from most of those that begin with `$`.
pub fn keywords() -> impl Iterator<Item = &'static str> {
    let with_schemas = NESTING.into_iter().chain(NAMING);
    with_schemas
        .chain(ASSERTIONS.split_whitespace())
        .chain(ANNOTATIONS)
        .chain(OTHERS.split_whitespace())
}

/// The words in `schema` that stand where a keyword would, and are neither one nor an extension.
pub fn unknown_words(schema: &Value) -> BTreeSet<&str> {
    let mut unknown = BTreeSet::new();
    find_unknown(schema, &mut unknown);
    unknown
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
            value
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(_, child)| find_unknown(child, unknown));
        } else if !word.starts_with('$')
            && !word.starts_with("x-")
            && keywords().all(|known| known != word)
        {
            unknown.insert(word);
        }
    }
}

/// Whether `keyword` is a comment or one of the usual annotations.
pub(crate) fn is_annotation(keyword: &str) -> bool {
    keyword == "$comment" || ANNOTATIONS.contains(&keyword)
}

/// Whether `schema` is made of other schemas, by combining them or by a `$ref`.
pub(crate) fn is_combined(schema: &Value) -> bool {
    COMBINING.iter().chain(&["$ref"]).any(|keyword| schema.get(keyword).is_some())
}

/// The schema that a `$ref` such as `#/$defs/name` points to within `root`.
pub(crate) fn resolve<'a>(reference: &str, root: &'a Value) -> Option<&'a Value> {
    root.pointer(reference.strip_prefix('#')?)
}

/// The schema that `schema` refers to, if it has a `$ref` into `root`.
pub(crate) fn referred_to<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    resolve(schema["$ref"].as_str()?, root)
}
