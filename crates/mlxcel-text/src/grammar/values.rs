//! The grammar of a call's arguments, where a family writes them in Python's or Gemma's notation.

use std::collections::HashMap;

use mlxcel_base::{Error, Result};
use serde_json::Value;

use super::branches::{Branch, Keywords, branches};
use super::lark::{Lark, one_of, text};
use super::members::Members;
use super::shape::Schema;
use super::strings::{characters, is_free};
use crate::formats::{JSON, Syntax};

const BARE_KEY: &str = r"/[a-zA-Z0-9_$@.\/-]{1,64}/";
const QUOTED_KEY: &str = r#"/[^'"\\\x00-\x1f]{1,64}/"#;
/// The most rules: far more than a real tool's schema takes, with one rule for each part.
const MAX_RULES: usize = 20_000;

pub(super) struct ValueGrammar<'a> {
    pub lark: &'a mut Lark,
    pub schema: &'a Schema,
    syntax: &'static Syntax,
    /// The rule for each subschema, by its JSON. Finding a rule here also ends the recursion of a
    /// recursive schema.
    rules: HashMap<String, String>,
}

/// Whether a member is one of the call's arguments, or lies in a nested object.
#[derive(Clone, Copy)]
enum Level {
    Arguments,
    Nested,
}

pub(super) fn literal_arguments(
    lark: &mut Lark,
    schema: &Schema,
    syntax: &'static Syntax,
) -> Result<String> {
    let [open, close] = syntax.argument_brackets.map(text);
    let mut grammar = ValueGrammar::new(lark, schema, syntax);
    let objects = grammar.objects()?.into_iter();
    let choices = objects.map(|members| grammar.members(members, Level::Arguments, ""));
    let choices = choices.collect::<Result<_>>()?;
    Ok(format!("{open} {} {close}", grammar.choose(choices, "")?))
}

impl<'a> ValueGrammar<'a> {
    pub fn new(lark: &'a mut Lark, schema: &'a Schema, syntax: &'static Syntax) -> Self {
        Self { lark, schema, syntax, rules: HashMap::new() }
    }

    /// The alternatives for a call's arguments.
    pub fn objects(&self) -> Result<Vec<Members>> {
        let of_object = |branch| match branch {
            Branch::Typed(name, keywords) if name == "object" => {
                Some(self.members_of(&keywords, ""))
            }
            _ => None,
        };
        branches(self.schema, &self.schema.root, "")?.into_iter().filter_map(of_object).collect()
    }

    fn members_of(&self, keywords: &Keywords, place: &str) -> Result<Members> {
        Members::of(keywords, self.schema, place, self.syntax.sorts_keys)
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

    pub fn branch(&mut self, branch: Branch, place: &str) -> Result<String> {
        let (name, keywords) = match branch {
            Branch::Constant(value) => return Ok(self.constant(&value)),
            Branch::Typed(name, keywords) => (name, keywords),
        };
        let part = Value::from(keywords.clone());
        let is_plain_json = *self.syntax == JSON && !part.to_string().contains("\"$ref\"");
        Ok(match name.as_str() {
            "object" if !is_plain_json => {
                let members = self.members_of(&keywords, place)?;
                format!(r#""{{" {} "}}""#, self.members(members, Level::Nested, place)?)
            }
            "array" if !is_plain_json => format!(r#""[" {} "]""#, self.items(&keywords, place)?),
            "string" if *self.syntax != JSON => self.string(&keywords),
            _ => self.json(&part),
        })
    }

    fn json(&mut self, part: &Value) -> String {
        self.lark.rule(&format!("%json {}", self.schema.for_llguidance(part)))
    }

    fn string(&mut self, keywords: &Keywords) -> String {
        let quote = &self.syntax.quotes[0];
        let open = self.lark.marker(quote.mark);
        if !quote.has_escapes {
            return format!("{open} {}", self.lark.until(&characters(keywords, "."), quote.mark));
        }
        let plain = format!(r"[^{}\\]", quote.mark);
        let character = if is_free(keywords) { format!(r#"{plain}|\\[\\'"nrt]"#) } else { plain };
        let mark = text(quote.mark);
        let in_family_quotes =
            self.lark.terminal(&format!("{mark} {} {mark}", characters(keywords, &character)));
        one_of([in_family_quotes, self.json(&keywords.clone().into())])
    }

    fn constant(&self, value: &Value) -> String {
        self.word_or_constant(value, self.syntax.has_python_words)
    }

    pub fn word_or_constant(&self, value: &Value, has_python_words: bool) -> String {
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
                    format!("{} {}", self.key(key, Level::Nested), self.constant(value))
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

    /// Whether keys go without quotes, and what follows them.
    fn key_notation(&self, level: Level) -> (bool, &'static str) {
        match level {
            Level::Arguments => (self.syntax.has_bare_arguments, self.syntax.after_argument),
            Level::Nested => (self.syntax.has_bare_keys, self.syntax.after_key),
        }
    }

    /// A key, with all that stands before its value.
    fn key(&self, key: &str, level: Level) -> String {
        let (is_bare, after) = self.key_notation(level);
        if is_bare && !key.is_empty() && key.chars().all(Syntax::is_in_name) {
            return text(&format!("{key}{after}"));
        }
        format!("{} {}", self.constant_string(key), text(after))
    }

    fn other_key(&mut self, narrowing: &str, level: Level) -> Result<String> {
        let (is_bare, after) = self.key_notation(level);
        let after = text(after);
        if is_bare {
            return Ok(self.lark.terminal(&format!("({BARE_KEY}{narrowing}) {after}")));
        }
        if narrowing.is_empty() {
            return Ok(format!(
                "{} {after}",
                self.value(&serde_json::json!({"type": "string"}), "")?
            ));
        }
        let quoted = |mark| format!("{0} ({QUOTED_KEY}{narrowing}) {0}", text(mark));
        let key = one_of([self.syntax.quotes[0].mark, "\""].map(quoted));
        Ok(format!("{} {after}", self.lark.terminal(&key)))
    }

    fn members(&mut self, members: Members, level: Level, place: &str) -> Result<String> {
        let separator = text(self.syntax.separator);
        // Built from the last member backwards: the rule for the remaining members at the object's
        // start, and the rule for them after an earlier member.
        let mut as_first = text("");
        let mut as_later = text("");
        let mut others = Vec::new();
        for kind in &members.others {
            let value = self.value(&kind.schema, &format!("{place}/additionalProperties"))?;
            others.push(format!("{} {value}", self.other_key(&kind.narrowing, level)?));
        }
        if !others.is_empty() {
            let other = self.lark.rule(&one_of(others));
            as_later = self.lark.rule(&format!("({separator} {other})*"));
            as_first = format!("({other} {as_later})?");
        }
        for named in members.named.iter().rev() {
            let value = self.value(&named.schema, &format!("{place}/properties/{}", named.key))?;
            let key = self.key(&named.key, level);
            let member = self.lark.rule(&format!("{key} {value} {as_later}"));
            if named.is_required {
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
        // The first item has no separator before it, so it is written out like the `prefixItems`.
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

    pub fn choose(&self, choices: Vec<String>, place: &str) -> Result<String> {
        if choices.is_empty() {
            return Err(Error::input(format!("nothing fits {} at #{place}", self.schema.title)));
        }
        Ok(one_of(choices))
    }
}
