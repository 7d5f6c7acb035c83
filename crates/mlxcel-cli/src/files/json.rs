//! JSON that may have comments and trailing commas, and objects whose complaints name the field.

use anyhow::{Context, Result, bail};
use mlxcel::tools::replace_non_finite;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A `NaN`, which is how data frames write a missing value, is null.
pub fn parse(text: &str) -> Result<Value> {
    let text = text.trim_end();
    let fenced = text.trim_start().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    let text = fenced.map_or(text, |inner| inner.trim_start_matches(char::is_alphabetic));
    Ok(serde_json_lenient::from_str(&replace_non_finite(text))?)
}

/// The fields of an object that are not taken yet. A null is the same as no field.
pub struct Fields {
    unread: Map<String, Value>,
    /// The names that have been asked for.
    known: Vec<&'static str>,
}

impl Fields {
    pub fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self { unread: fields, known: Vec::new() }
    }

    /// The field that has one of `names`, which all mean the same.
    pub fn take<T: DeserializeOwned>(&mut self, names: &[&'static str]) -> Result<Option<T>> {
        self.known.extend(names);
        let mut found = names.iter().filter_map(|name| self.unread.shift_remove_entry(*name));
        let Some((name, value)) = found.next() else {
            return Ok(None);
        };
        if let Some((other, _)) = found.find(|(_, other)| *other != value) {
            bail!("`{name}` and `{other}` mean the same, but differ");
        }
        let taken = T::deserialize(&value).or_else(|_| T::deserialize(plain_numbers(value)));
        taken.map(Some).with_context(|| format!("`{name}` is wrong"))
    }

    /// Accepts fields that have no bearing on an answer.
    pub fn pass_over(&mut self, names: &[&str]) {
        self.unread.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// The names of the fields that are left. An error if one looks like a slip of the pen.
    pub fn finish(self) -> Result<Vec<String>> {
        for name in self.unread.keys() {
            if let Some(meant) = self.known.iter().find(|known| is_near_miss(name, known)) {
                bail!("there is no field `{name}`; is `{meant}` meant?");
            }
        }
        Ok(self.unread.into_iter().map(|(name, _)| name).collect())
    }
}

/// Data frames write 2.0 for 2, and what comes from a table may have "2".
fn plain_numbers(value: Value) -> Value {
    match (value.as_f64(), value) {
        (Some(float), _) if float == float as i64 as f64 => (float as i64).into(),
        (_, Value::Array(items)) => items.into_iter().map(plain_numbers).collect(),
        (_, Value::String(text)) => text
            .trim()
            .parse()
            .map_or(text.as_str().into(), |number| plain_numbers(Value::Number(number))),
        (_, value) => value,
    }
}

pub fn is_near_miss(name: &str, known: &str) -> bool {
    let plain = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    let sorted = |name: &str| {
        let mut letters: Vec<char> = name.trim_end_matches('s').chars().collect();
        letters.sort_unstable();
        letters
    };
    let (name, known) = (plain(name), plain(known));
    let distance = strsim::osa_distance(&name, &known);
    // A short name has honest neighbours: `step` and `stop`, `idx` and `id`.
    match known.len() {
        0..=2 => distance == 0,
        3..=5 => distance == 0 || distance == 1 && sorted(&name) == sorted(&known),
        6..=10 => distance <= 1,
        _ => distance <= 2,
    }
}
