//! A request's parameters, each of which is taken once.

use std::fmt::Display;

use axum::http::StatusCode;
use indexmap::IndexMap;
use mlxcel_base::plain_numbers;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::typos::is_typo_of;
use crate::error::{ApiError, Result};

/// Parameters that say who asks, or how a provider should bill, rank, cache or keep a request.
const HINTS: [&str; 15] = [
    "cache_control",
    "cache_prompt",
    "client_metadata",
    "keep_alive",
    "metadata",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "user",
    "verbosity",
];

/// The most JSON values in a body. Parsed into a tree, each takes about a hundred bytes, however short its text is.
const MAX_VALUES: usize = 250_000;
/// Parameters that the server only ever reads as lists of numbers or texts.
const FLAT: [&str; 6] =
    ["prompt", "context", "token_ids", "tokens", "stop_token_ids", "logit_bias"];

type Members = IndexMap<String, Box<RawValue>>;

/// The parameters of a request. Each stays JSON text until it is taken, and is then parsed straight
/// into the type that is asked for.
/// A null is the same as no parameter.
pub struct Fields {
    unread: Members,
    /// The names that have been asked for, to tell a typo from an unknown name.
    known: Vec<&'static str>,
    /// Set for a file, which may come from a data set and have columns that are no parameters.
    is_lenient: bool,
    /// How many JSON values have been counted against [`MAX_VALUES`].
    values: usize,
}

impl Fields {
    /// Reads the body of an HTTP request.
    pub(crate) fn strict(json: &str) -> Result<Self> {
        if count_values(json, 1) > MAX_VALUES {
            return Err(too_many_values());
        }
        let members = serde_json::from_str(json).map_err(|error| {
            bad_body(format_args!("is not a JSON object: {error}"))
                .because("the body is not a JSON object")
        })?;
        let mut fields = Self::new(members, false);
        let is_tree = |name: &str| !FLAT.contains(&name) && !HINTS.contains(&name);
        let trees = fields.unread.iter().filter(|(name, _)| is_tree(name));
        let values = trees.map(|(_, value)| count_values(value.get(), usize::MAX)).sum();
        fields.add_values(values)?;
        Ok(fields)
    }

    /// Reads a request that was saved in a file.
    pub fn lenient(json: &str) -> serde_json::Result<Self> {
        Ok(Self::new(serde_json::from_str(json)?, true))
    }

    fn new(mut unread: Members, is_lenient: bool) -> Self {
        unread.retain(|_, value| value.get() != "null");
        Self { unread, known: Vec::new(), is_lenient, values: 0 }
    }

    pub(crate) fn is_lenient(&self) -> bool {
        self.is_lenient
    }

    /// Counts JSON that lies inside a string, and will be parsed, against the limit on values.
    pub(crate) fn count_embedded(&mut self, json: &str) -> Result<()> {
        self.add_values(count_values(json, usize::MAX))
    }

    fn add_values(&mut self, count: usize) -> Result<()> {
        self.values += count;
        if self.values > MAX_VALUES && !self.is_lenient { Err(too_many_values()) } else { Ok(()) }
    }

    /// Whether the parameter is there, and has not been taken.
    pub fn has(&self, name: &str) -> bool {
        self.unread.contains_key(name)
    }

    /// The JSON of a parameter, which stays unread.
    pub fn peek(&self, name: &str) -> Option<&str> {
        self.unread.get(name).map(|value| value.get())
    }

    /// Turns the members of the object `name` into parameters.
    pub fn flatten(&mut self, name: &'static str) -> Result<()> {
        let members: Members = self.take(name)?.unwrap_or_default();
        self.unread.extend(members.into_iter().filter(|(_, value)| value.get() != "null"));
        Ok(())
    }

    /// Removes a parameter and parses it. `None` if the request does not have it.
    pub fn take<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.known.push(name);
        let value = self.unread.shift_remove(name);
        value.map(|value| self.parse(name, value.get())).transpose()
    }

    /// Takes a parameter that has several `names`. If it comes twice, the values must agree.
    pub fn take_any<T>(&mut self, names: &[&'static str]) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialEq,
    {
        let mut found = None;
        for name in names {
            match (&found, self.take(name)?) {
                (Some((first, value)), Some(other)) if *value != other => {
                    let complaint = format!("and `{first}` mean the same, but differ");
                    return Err(ApiError::invalid(name, complaint));
                }
                (None, Some(value)) => found = Some((name, value)),
                _ => {}
            }
        }
        Ok(found.map(|(_, value)| value))
    }

    /// Takes a parameter whose name data sets also give to a column, such as `reasoning`. In a file, a value of
    /// another type is such a column, and stays unread.
    pub(crate) fn take_unless_column<T: DeserializeOwned>(
        &mut self,
        name: &'static str,
    ) -> Result<Option<T>> {
        let is_column = || self.peek(name).is_none_or(|json| self.parse::<T>(name, json).is_err());
        if self.is_lenient && is_column() { Ok(None) } else { self.take(name) }
    }

    /// Takes a hint, to repeat it in the reply.
    pub(crate) fn take_hint(&mut self, name: &'static str) -> Result<Value> {
        self.add_values(self.peek(name).map_or(0, |json| count_values(json, usize::MAX)))?;
        Ok(self.take(name)?.unwrap_or_default())
    }

    pub(crate) fn require<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<T> {
        self.take(name)?.ok_or_else(|| ApiError::invalid(name, "is missing"))
    }

    pub(crate) fn flag(&mut self, name: &'static str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    /// Accepts an unsupported parameter if its value is one of those that change nothing.
    pub(crate) fn accept_only(&mut self, name: &'static str, harmless: &[Value]) -> Result<()> {
        match self.take::<Value>(name)?.map(|value| respell_numbers(value, false)) {
            Some(value) if !harmless.contains(&value) => {
                Err(ApiError::invalid(name, format!("is {value}, which is not supported")))
            }
            _ => Ok(()),
        }
    }

    /// Accepts parameters that have no bearing on the answer.
    pub fn ignore(&mut self, names: &[&str]) {
        self.unread.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Refuses any parameter that is left. For a file it returns their names instead, unless one looks
    /// like a typo.
    pub fn finish(mut self) -> Result<Vec<String>> {
        self.ignore(&HINTS);
        for name in self.unread.keys() {
            let meant = self.known.iter().find(|known| is_typo_of(name, known));
            if meant.is_some() || !self.is_lenient {
                return Err(ApiError::unknown(name, meant.copied()));
            }
        }
        Ok(self.unread.into_keys().collect())
    }

    fn parse<T: DeserializeOwned>(&self, name: &str, json: &str) -> Result<T> {
        serde_json::from_str(json).or_else(|error| {
            let may_be_tree = self.is_lenient || count_values(json, usize::MAX) <= MAX_VALUES;
            let tree = may_be_tree.then(|| serde_json::from_str(json).ok()).flatten();
            let plain = tree.map(|tree| respell_numbers(tree, self.is_lenient));
            plain.and_then(|plain| T::deserialize(plain).ok()).ok_or_else(|| {
                // The error's position counts from the start of the parameter, and would mislead.
                let place = format!(" at line {} column {}", error.line(), error.column());
                ApiError::invalid(name, format!("is wrong: {error}").trim_end_matches(&place))
            })
        })
    }
}

pub(super) fn bad_body(complaint: impl Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("the body {complaint}"))
}

fn too_many_values() -> ApiError {
    bad_body(format_args!("has more than {MAX_VALUES} JSON values"))
        .because("the body has too many JSON values")
}

/// Many programs write 2.0 for 2, and what comes from a table may have "2".
fn respell_numbers(value: Value, reads_texts: bool) -> Value {
    let plain = |value| respell_numbers(value, reads_texts);
    match value {
        Value::Array(items) => items.into_iter().map(plain).collect(),
        Value::Object(members) => {
            members.into_iter().map(|(name, value)| (name, respell_numbers(value, false))).collect()
        }
        Value::String(text) if reads_texts => {
            text.trim().parse().map_or(text.as_str().into(), |number| plain(Value::Number(number)))
        }
        value => plain_numbers(value),
    }
}

/// About how many values `json` has within `max_depth` brackets, without building any.
pub(crate) fn count_values(json: &str, max_depth: usize) -> usize {
    let mut count = 0;
    let mut depth = 0_usize;
    let mut is_in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            _ if is_in_string => {}
            b'[' | b'{' | b',' => {
                depth += usize::from(byte != b',');
                count += usize::from(depth <= max_depth);
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    count
}
