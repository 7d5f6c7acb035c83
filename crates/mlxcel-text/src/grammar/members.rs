//! The members that a schema allows an object, for notations other than JSON.

use fancy_regex::Regex;
use mlxcel_base::Result;
use serde_json::{Map, Value, json};

use super::branches::Keywords;
use super::lark::{one_of, text};
use super::patterns::{search_pattern, terminal};
use super::shape::Schema;

const UNENFORCED: [&str; 2] = ["maxProperties", "minProperties"];

/// An object's members. The named ones come in order, and then any number of the others.
pub(super) struct Members {
    pub named: Vec<Named>,
    pub others: Vec<Others>,
}

pub(super) struct Named {
    pub key: String,
    pub schema: Value,
    pub is_required: bool,
}

/// Members whose keys the schema does not name: those of one key pattern, or the additional
/// properties.
pub(super) struct Others {
    /// A suffix such as ` & ~"a"` that narrows a terminal for any key to these members' keys. It
    /// may be empty.
    pub narrowing: String,
    pub schema: Value,
}

impl Members {
    /// The members that `keywords` allow. A schema that names properties gets other members only if
    /// it allows them explicitly.
    pub fn of(keywords: &Keywords, schema: &Schema, place: &str, sorts_keys: bool) -> Result<Self> {
        if let Some(keyword) = UNENFORCED.iter().find(|name| keywords.contains_key(**name))
            && schema.is_strict
        {
            return Err(schema.cannot_enforce(keyword, place));
        }
        let by_name = |keyword| keywords.get(keyword).and_then(Value::as_object).cloned();
        let mut properties = by_name("properties").unwrap_or_default();
        let patterns = by_name("patternProperties").unwrap_or_default();
        let additional = keywords.get("additionalProperties");
        let listed = keywords.get("required").and_then(Value::as_array).into_iter().flatten();
        let required: Map<_, _> =
            listed.filter_map(Value::as_str).map(|key| (key.into(), Value::Null)).collect();
        for key in required.keys() {
            properties.entry(key).or_insert(Value::Null);
        }
        if sorts_keys {
            properties.sort_keys();
        }

        let regexes =
            patterns.iter().filter_map(|(key, schema)| Some((Regex::new(key).ok()?, schema)));
        let regexes = Vec::from_iter(regexes);
        let mut named = Vec::new();
        for (key, declared) in &properties {
            let matching = regexes.iter().filter(|(regex, _)| regex.is_match(key).unwrap_or(true));
            let all = Some(declared).filter(|declared| !declared.is_null()).into_iter();
            let schema = match Vec::from_iter(all.chain(matching.map(|(_, schema)| *schema)))[..] {
                [] => additional.cloned().unwrap_or(true.into()),
                [only] => only.clone(),
                ref all => json!({"allOf": all}),
            };
            let is_required = required.contains_key(key);
            if is_required || schema != false {
                named.push(Named { key: key.clone(), schema, is_required });
            }
        }

        let terminals: Vec<_> = patterns
            .keys()
            .filter_map(|key| search_pattern(key))
            .map(|key| terminal(&key))
            .collect();
        let unnamed = match properties.is_empty() {
            true => String::new(),
            false => format!(" & ~{}", one_of(properties.keys().map(|key| text(key)))),
        };
        // A key that two patterns match would have to fit both schemas, so such keys are not
        // allowed.
        let only = |pattern: Option<usize>| {
            let narrow = |(index, terminal)| {
                format!(" & {}{terminal}", if Some(index) == pattern { "" } else { "~" })
            };
            unnamed.clone() + &String::from_iter(terminals.iter().enumerate().map(narrow))
        };
        let is_free = properties.is_empty() && patterns.is_empty();
        let additional = additional.or(is_free.then_some(&Value::Bool(true)));
        let others = (patterns.values().enumerate().map(|(index, schema)| (Some(index), schema)))
            .chain(additional.map(|schema| (None, schema)))
            .filter(|(_, schema)| **schema != false)
            .map(|(index, schema)| Others { narrowing: only(index), schema: schema.clone() });
        Ok(Self { named, others: others.collect() })
    }
}
