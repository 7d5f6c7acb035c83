//! The grammar of a call's arguments, where a family does not write them as JSON.

use std::collections::HashMap;

use mlxcel_core::{Error, Result};
use serde_json::Value;

use super::branches::{Branch, Keywords, branches};
use super::lark::{Lark, one_of, text};
use super::shape::Schema;
use super::strings::characters;
use crate::markup::{JSON, Syntax, Tags};

const BARE_KEY: &str = "/[a-zA-Z_][a-zA-Z0-9_-]{0,63}/";
const UNENFORCED_IN_OBJECTS: [&str; 3] = ["maxProperties", "minProperties", "patternProperties"];
/// Far above what a tool's schema takes, whose parts each become a rule.
const MAX_RULES: usize = 20_000;

pub(super) struct ValueGrammar<'a> {
    lark: &'a mut Lark,
    schema: &'a Schema,
    /// Between tags, what is no string is JSON.
    syntax: &'static Syntax,
    /// By the text of a schema, which also ends a recursive one.
    rules: HashMap<String, String>,
}

/// How the members of an object are written.
#[derive(Clone, Copy)]
enum Members {
    Tagged(&'static Tags),
    Arguments,
    Nested,
}

pub(super) fn literal_arguments(
    lark: &mut Lark,
    schema: &Schema,
    syntax: &'static Syntax,
) -> Result<String> {
    let [open, close] = syntax.argument_brackets.map(text);
    let members = ValueGrammar::new(lark, schema, syntax).arguments(Members::Arguments)?;
    Ok(format!("{open} {members} {close}"))
}

pub(super) fn tagged_arguments(
    lark: &mut Lark,
    schema: &Schema,
    tags: &'static Tags,
) -> Result<String> {
    let members = ValueGrammar::new(lark, schema, &JSON).arguments(Members::Tagged(tags))?;
    Ok(format!("{members} {}", lark.marker(tags.end)))
}

impl<'a> ValueGrammar<'a> {
    fn new(lark: &'a mut Lark, schema: &'a Schema, syntax: &'static Syntax) -> Self {
        Self { lark, schema, syntax, rules: HashMap::new() }
    }

    fn arguments(&mut self, style: Members) -> Result<String> {
        let mut choices = Vec::new();
        for branch in branches(self.schema, &self.schema.root, "")? {
            if let Branch::Typed(name, keywords) = branch
                && name == "object"
            {
                choices.push(self.members(&keywords, style, "")?);
            }
        }
        self.choose(choices, "")
    }

    fn value(&mut self, part: &Value, place: &str) -> Result<String> {
        let key = part.to_string();
        if let Some(rule) = self.rules.get(&key) {
            return Ok(rule.clone());
        }
        if self.rules.len() > MAX_RULES {
            return Err(Error::input(format!("{} has too many alternatives", self.schema.title)));
        }
        let rule = self.lark.declare();
        self.rules.insert(key, rule.clone());
        let choices = branches(self.schema, part, place)?
            .into_iter()
            .map(|branch| self.branch(branch, place));
        let choices = choices.collect::<Result<_>>()?;
        let body = self.choose(choices, place)?;
        self.lark.define(&rule, &body);
        Ok(rule)
    }

    fn branch(&mut self, branch: Branch, place: &str) -> Result<String> {
        let (name, keywords) = match branch {
            Branch::Constant(value) => return Ok(self.constant(&value)),
            Branch::Typed(name, keywords) => (name, keywords),
        };
        let part = Value::from(keywords.clone());
        let is_plain_json = *self.syntax == JSON && !part.to_string().contains("\"$ref\"");
        Ok(match name.as_str() {
            "object" if !is_plain_json => {
                format!(r#""{{" {} "}}""#, self.members(&keywords, Members::Nested, place)?)
            }
            "array" if !is_plain_json => format!(r#""[" {} "]""#, self.items(&keywords, place)?),
            "string" if *self.syntax != JSON => self.string(&keywords),
            _ => self.json(&part),
        })
    }

    /// A value between tags, with the closing one.
    fn tagged_value(&mut self, part: &Value, tags: &Tags, place: &str) -> Result<String> {
        let close = self.lark.marker(tags.after_value);
        let mut choices = Vec::new();
        for branch in branches(self.schema, part, place)? {
            choices.push(match branch {
                Branch::Typed(name, keywords) if name == "string" => {
                    self.lark.until(&characters(&keywords, "."), tags.after_value)
                }
                Branch::Constant(Value::String(string)) => {
                    self.lark.until(&text(&string), tags.after_value)
                }
                Branch::Constant(value) => {
                    format!("{} {close}", self.word_or_constant(&value, true))
                }
                typed => format!("{} {close}", self.branch(typed, place)?),
            });
        }
        self.choose(choices, place)
    }

    fn json(&mut self, part: &Value) -> String {
        self.lark.rule(&format!("%json {}", self.schema.for_llguidance(part)))
    }

    fn string(&mut self, keywords: &Keywords) -> String {
        let is_free = !["minLength", "maxLength", "pattern", "format"]
            .iter()
            .any(|name| keywords.contains_key(*name));
        let quote = &self.syntax.quotes[0];
        let open = self.lark.marker(quote.mark);
        if !quote.has_escapes {
            return format!("{open} {}", self.lark.until(&characters(keywords, "."), quote.mark));
        }
        let plain = format!(r"[^{}\\]", quote.mark);
        let character = if is_free { format!(r#"{plain}|\\[\\'"nrt]"#) } else { plain };
        let mark = text(quote.mark);
        let own =
            self.lark.terminal(&format!("{mark} {} {mark}", characters(keywords, &character)));
        one_of([own, self.json(&keywords.clone().into())])
    }

    fn constant(&self, value: &Value) -> String {
        self.word_or_constant(value, self.syntax.has_python_words)
    }

    fn word_or_constant(&self, value: &Value, has_python_words: bool) -> String {
        let as_json = text(&value.to_string());
        let separator = format!(" {} ", text(self.syntax.separator));
        match value {
            Value::Bool(true) if has_python_words => one_of([as_json, text("True")]),
            Value::Bool(false) if has_python_words => one_of([as_json, text("False")]),
            Value::Null if has_python_words => one_of([as_json, text("None")]),
            Value::String(string) => self.constant_string(string),
            Value::Array(items) => {
                let items: Vec<_> = items.iter().map(|item| self.constant(item)).collect();
                format!(r#""[" {} "]""#, items.join(&separator))
            }
            Value::Object(fields) => {
                let member = |(key, value): (&String, &Value)| {
                    format!("{} {}", self.key(key, Members::Nested), self.constant(value))
                };
                format!(
                    r#""{{" {} "}}""#,
                    Vec::from_iter(fields.iter().map(member)).join(&separator)
                )
            }
            _ => as_json,
        }
    }

    fn constant_string(&self, string: &str) -> String {
        let as_json = text(&Value::from(string).to_string());
        let quote = &self.syntax.quotes[0];
        let mark = quote.mark;
        match quote.has_escapes {
            _ if *self.syntax == JSON || string.contains(mark) => as_json,
            true if string.contains('\\') => as_json,
            true => one_of([text(&format!("{mark}{string}{mark}")), as_json]),
            false => format!("{0} {1} {0}", self.lark.marker(mark), text(string)),
        }
    }

    /// A key, with all that stands before its value.
    fn key(&self, key: &str, style: Members) -> String {
        let (is_bare, after) = match style {
            Members::Tagged(tags) => {
                return self.lark.marker(&format!("{}{key}{}", tags.before_key, tags.before_value));
            }
            Members::Arguments => (self.syntax.has_bare_arguments, self.syntax.after_argument),
            Members::Nested => (self.syntax.has_bare_keys, self.syntax.after_key),
        };
        if is_bare && !key.is_empty() && key.chars().all(Syntax::is_in_name) {
            return text(&format!("{key}{after}"));
        }
        format!("{} {}", self.constant_string(key), text(after))
    }

    fn any_key(&mut self, style: Members) -> Result<String> {
        Ok(match style {
            Members::Tagged(tags) => {
                let [before, after] =
                    [tags.before_key, tags.before_value].map(|tag| self.lark.marker(tag));
                format!("{before} {BARE_KEY} {after}")
            }
            Members::Arguments => format!("{BARE_KEY} {}", text(self.syntax.after_argument)),
            Members::Nested if self.syntax.has_bare_keys => {
                format!("{BARE_KEY} {}", text(self.syntax.after_key))
            }
            Members::Nested => {
                let key = self.value(&serde_json::json!({"type": "string"}), "")?;
                format!("{key} {}", text(self.syntax.after_key))
            }
        })
    }

    fn member_value(&mut self, part: &Value, style: Members, place: &str) -> Result<String> {
        match style {
            Members::Tagged(tags) => self.tagged_value(part, tags, place),
            _ => self.value(part, place),
        }
    }

    /// An object has the properties that its schema names, in order, or any if that names none.
    fn members(&mut self, keywords: &Keywords, style: Members, place: &str) -> Result<String> {
        if let Some(keyword) =
            UNENFORCED_IN_OBJECTS.iter().find(|name| keywords.contains_key(**name))
            && self.schema.is_strict
        {
            return Err(self.schema.cannot_enforce(keyword, place));
        }
        let separator =
            text(if matches!(style, Members::Tagged(_)) { "" } else { self.syntax.separator });
        let others = keywords.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let required =
            keywords.get("required").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        let mut properties =
            keywords.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
        for name in required.iter().filter_map(Value::as_str) {
            properties.entry(name).or_insert_with(|| others.clone());
        }
        properties.retain(|name, part| *part != false || required.iter().any(|own| own == name));
        if properties.is_empty() && *others != false {
            let value =
                self.member_value(others, style, &format!("{place}/additionalProperties"))?;
            let member = format!("{} {value}", self.any_key(style)?);
            return Ok(format!("({member} ({separator} {member})*)?"));
        }
        if self.syntax.sorts_keys {
            properties.sort_keys();
        }
        // The members from one on: as the first of the object, and after another.
        let mut as_first = text("");
        let mut as_later = text("");
        for (name, part) in properties.iter().rev() {
            let value = self.member_value(part, style, &format!("{place}/properties/{name}"))?;
            let member = self.lark.rule(&format!("{} {value} {as_later}", self.key(name, style)));
            if required.iter().any(|own| own == name) {
                as_later = format!("{separator} {member}");
                as_first = member;
            } else {
                as_later = self.lark.rule(&format!("{separator} {member} | {as_later}"));
                as_first = self.lark.rule(&format!("{member} | {as_first}"));
            }
        }
        Ok(as_first)
    }

    fn items(&mut self, keywords: &Keywords, place: &str) -> Result<String> {
        let count = |keyword: &str| {
            keywords.get(keyword).and_then(Value::as_u64).map(|count| count as usize)
        };
        let (leading, others) = match (keywords.get("prefixItems"), keywords.get("items")) {
            (Some(Value::Array(leading)), others) => (&leading[..], others),
            (_, Some(Value::Array(leading))) => (&leading[..], keywords.get("additionalItems")),
            (_, others) => (&[][..], others),
        };
        let others = others.unwrap_or(&Value::Bool(true));
        let fewest = count("minItems").unwrap_or(0);
        let most = if *others == false { Some(leading.len()) } else { None };
        let most = most.into_iter().chain(count("maxItems")).min();
        if most.is_some_and(|most| most < fewest) {
            return self.choose(Vec::new(), place);
        }
        // The first item has no separator, so it counts among the leading ones.
        let spelt_out = leading.len().max(1).min(most.unwrap_or(usize::MAX));
        let separator = text(self.syntax.separator);
        let mut rest = text("");
        if most != Some(spelt_out) {
            let item = self.value(others, &format!("{place}/items"))?;
            let most = most.map_or(String::new(), |most| (most - spelt_out).to_string());
            rest = format!("({separator} {item}){{{},{most}}}", fewest.saturating_sub(spelt_out));
        }
        for index in (0..spelt_out).rev() {
            let item =
                self.value(leading.get(index).unwrap_or(others), &format!("{place}/items"))?;
            let before = if index == 0 { "" } else { &separator };
            let optional = if index < fewest { "" } else { "?" };
            rest = self.lark.rule(&format!("({before} {item} {rest}){optional}"));
        }
        Ok(rest)
    }

    fn choose(&self, choices: Vec<String>, place: &str) -> Result<String> {
        if choices.is_empty() {
            return Err(Error::input(format!("nothing fits {} at #{place}", self.schema.title)));
        }
        Ok(one_of(choices))
    }
}
