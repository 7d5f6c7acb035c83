//! The grammar of arguments that stand as bare text between tags.
//!
//! A string and all the tags up to the next key are one terminal. That way the string can also end
//! without its closing tag, which models leave out and the parser accepts.

use std::collections::BTreeMap;

use mlxcel_base::Result;
use serde_json::Value;

use super::branches::{Branch, Keywords, branches};
use super::lark::{ANY_TEXT, Lark, one_of, text};
use super::members::Members;
use super::shape::Schema;
use super::strings::{characters, is_free};
use super::values::ValueGrammar;
use crate::formats::{JSON, Tags};

const ANY_KEY: &str = r#"/[^<>"\s]([^<>"\n]{0,62}[^<>"\s])?/"#;

struct TaggedGrammar<'a> {
    /// The grammar of values other than strings, which are written as JSON.
    values: ValueGrammar<'a>,
    tags: &'static Tags,
    end: String,
}

/// What may follow an argument.
struct Rest {
    /// The rule for the remaining arguments, starting at the first one's key.
    keys: Option<String>,
    may_end: bool,
}

/// The grammar of one call's arguments. They end with `tags.end` and then `close`.
pub(super) fn tagged_arguments(
    lark: &mut Lark,
    schema: &Schema,
    tags: &'static Tags,
    close: &str,
) -> Result<String> {
    let values = ValueGrammar::new(lark, schema, &JSON);
    let mut grammar = TaggedGrammar { values, tags, end: [tags.end, close].concat() };
    let objects = grammar.values.objects()?.into_iter().map(|members| grammar.arguments(members));
    let choices = objects.collect::<Result<_>>()?;
    grammar.values.choose(choices, "")
}

impl TaggedGrammar<'_> {
    fn arguments(&mut self, members: Members) -> Result<String> {
        let keys = (!members.others.is_empty()).then(|| self.values.lark.declare());
        let mut rest = Rest { keys, may_end: true };
        if let Some(rule) = &rest.keys {
            let mut choices = Vec::new();
            for others in &members.others {
                let key = format!("({ANY_KEY}{})", others.narrowing);
                for (before, value) in self.values_by_tag(&others.schema, &rest, "")? {
                    choices.push(format!("{} {value}", self.values.lark.followed_by(&key, before)));
                }
            }
            self.values.lark.define(rule, &one_of(choices));
        }
        for named in members.named.iter().rev() {
            let place = format!("/properties/{}", named.key);
            let values = self.values_by_tag(&named.schema, &rest, &place)?;
            let given = values.iter().map(|(before, value)| {
                format!("{} {value}", self.values.lark.marker(&format!("{}{before}", named.key)))
            });
            let skipping = rest.keys.filter(|_| !named.is_required);
            let keys = one_of(given.chain(skipping));
            let may_end = rest.may_end && !named.is_required;
            rest = Rest { keys: Some(self.values.lark.rule(&keys)), may_end };
        }
        let ways = rest.ways(self.tags.before_key, &self.end);
        Ok(one_of(ways.map(|(tag, then)| format!("{} {then}", self.values.lark.marker(tag)))))
    }

    /// Each tag that may stand before a value of the schema `part`, with the grammar that follows it.
    fn values_by_tag(
        &mut self,
        part: &Value,
        rest: &Rest,
        place: &str,
    ) -> Result<Vec<(&'static str, String)>> {
        let mut by_tag = BTreeMap::<_, Vec<_>>::new();
        for branch in branches(self.values.schema, part, place)? {
            let is_string = match &branch {
                Branch::Typed(name, _) => name == "string",
                Branch::Constant(value) => value.is_string(),
            };
            by_tag.entry(self.tags.before(is_string)).or_default().push(branch);
        }
        // A schema that nothing fits is an error, which `value` reports.
        if by_tag.is_empty() {
            by_tag.insert(self.tags.before_value, Vec::new());
        }
        by_tag.into_iter().map(|(tag, all)| Ok((tag, self.value(all, rest, place)?))).collect()
    }

    /// The grammar of a value and of the `rest` of the arguments after it.
    fn value(&mut self, branches: Vec<Branch>, rest: &Rest, place: &str) -> Result<String> {
        let Tags { before_key, after_value, .. } = *self.tags;
        let mut choices = Vec::new();
        for branch in branches {
            let (body, is_string, may_be_unclosed) = match branch {
                Branch::Typed(name, keywords) if name == "string" && self.needs_lazy(&keywords) => {
                    choices.extend(self.counted_string(&keywords, rest));
                    continue;
                }
                Branch::Typed(name, keywords) if name == "string" => {
                    let tags = [after_value, before_key, &self.end];
                    let body = self.values.lark.without(&characters(&keywords, "."), &tags);
                    (body, true, is_free(&keywords))
                }
                Branch::Constant(Value::String(string)) => (text(&string), true, false),
                Branch::Constant(value) => {
                    (self.values.word_or_constant(&value, true), false, false)
                }
                typed => (self.values.branch(typed, place)?, false, false),
            };
            let lark = &mut self.values.lark;
            for (tag, then) in rest.ways(before_key, &self.end) {
                let closed = [after_value, tag].concat();
                if is_string {
                    choices.push(format!("{} {then}", lark.followed_by(&body, &closed)));
                } else {
                    choices.push(format!("{body} {} {then}", lark.marker(&closed)));
                }
                if may_be_unclosed {
                    choices.push(format!("{} {then}", lark.followed_by(&body, tag)));
                }
            }
        }
        self.values.choose(choices, place)
    }

    /// Whether a string needs a lazy terminal. The lexer cannot both count characters and exclude a
    /// tag that has no token.
    fn needs_lazy(&self, keywords: &Keywords) -> bool {
        let has = |keyword| keywords.contains_key(keyword);
        has("maxLength")
            && !has("pattern")
            && !has("format")
            && !self.values.lark.has_token(self.tags.after_value)
    }

    /// The alternatives for a string with a `maxLength`. The string ends at the first closing tag,
    /// which may not come before `minLength`.
    fn counted_string(&mut self, keywords: &Keywords, rest: &Rest) -> Vec<String> {
        let after_value = self.tags.after_value;
        let (close, after) = after_value.split_at(after_value.trim_end().len());
        let line_break = if close.starts_with('\n') { r#""\n"?"# } else { "" };
        let close = format!("{line_break} {}", text(close.trim()));
        let mut body = format!("({} {close})", characters(keywords, "."));
        if let Some(least @ 1..) = keywords.get("minLength").and_then(Value::as_u64) {
            body += &format!(" & ~(/(?s:.){{0,{}}}/ {close} {ANY_TEXT})", least - 1);
        }
        let lark = &mut self.values.lark;
        let string = lark.lazy(&body);
        let ways = rest.ways(self.tags.before_key, &self.end);
        ways.map(|(tag, then)| format!("{string} {} {then}", lark.marker(&[after, tag].concat())))
            .collect()
    }
}

impl Rest {
    /// Each tag that may come next, with the grammar that follows that tag.
    fn ways<'a>(
        &'a self,
        before_key: &'a str,
        end: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        let going_on = self.keys.as_deref().map(|keys| (before_key, keys));
        going_on.into_iter().chain(self.may_end.then_some((end, "")))
    }
}
