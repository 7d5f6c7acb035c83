//! Keeps the spelling of numbers in earlier tool calls.
//!
//! Parsing and printing would turn `1.50` into `1.5`, and round an id of 25 digits. So the template
//! gets an integer as a stand-in for each such number, and the number is put back in the rendered
//! text.

use mlxcel_base::json_string_length;
use serde_json::{Number, Value};

use crate::template;

/// A stand-in is a prefix of ten digits and an index of this many. An `i64` holds any 18 digits.
const INDEX_DIGITS: u32 = 8;

pub(crate) struct NumberSpellings {
    /// What every stand-in begins with. The prefix is random, so that no message can hold a
    /// stand-in on purpose.
    prefix: String,
    spellings: Vec<String>,
    needs_stand_in: fn(&str) -> bool,
}

impl NumberSpellings {
    pub fn new() -> Self {
        let prefix = fastrand::u64(1_000_000_000..9_000_000_000).to_string();
        Self { prefix, spellings: Vec::new(), needs_stand_in: |number| !keeps_its_spelling(number) }
    }

    /// Replaces only the numbers that parsing could round. The others will print as in Python.
    pub fn only_long() -> Self {
        let is_long = |number: &str| {
            number.bytes().filter(u8::is_ascii_digit).count() > f64::DIGITS as usize
                && !keeps_its_spelling(number)
        };
        Self { needs_stand_in: is_long, ..Self::new() }
    }

    /// Parses `json`, with stand-ins for its numbers. `None` if it is not JSON.
    pub fn parse(&mut self, json: &str) -> Option<Value> {
        serde_json::from_str::<serde::de::IgnoredAny>(json).ok()?;
        let mut replaced = String::with_capacity(json.len());
        let mut rest = json;
        while let Some(start) = rest.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
            replaced += &rest[..start];
            let token;
            (token, rest) = rest[start..].split_at(token_length(&rest[start..]));
            let has_room = self.spellings.len() < 10_usize.pow(INDEX_DIGITS);
            if token.starts_with('"') || !(self.needs_stand_in)(token) || !has_room {
                replaced += token;
            } else {
                let width = INDEX_DIGITS as usize;
                replaced += &format!("{}{:0width$}", self.prefix, self.spellings.len());
                self.spellings.push(token.into());
            }
        }
        serde_json::from_str(&(replaced + rest)).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.spellings.is_empty()
    }

    /// Replaces each stand-in in `text` with the number as it was spelt.
    pub fn restore(&self, text: String) -> String {
        if self.spellings.is_empty() {
            return text;
        }
        let mut restored = String::with_capacity(text.len());
        let mut rest = text.as_str();
        while let Some(start) = rest.find(&self.prefix) {
            let index = start + self.prefix.len();
            let end = index + INDEX_DIGITS as usize;
            let index = rest.get(index..end).and_then(|digits| digits.parse::<usize>().ok());
            if let Some(spelling) = index.and_then(|index| self.spellings.get(index)) {
                restored.extend([&rest[..start], spelling]);
                rest = &rest[end..];
            } else {
                restored += &rest[..=start];
                rest = &rest[start + 1..];
            }
        }
        restored + rest
    }
}

/// The length of the string or number that `json` begins with.
fn token_length(json: &str) -> usize {
    if !json.starts_with('"') {
        return json.find(|c| !"+-.eE0123456789".contains(c)).unwrap_or(json.len());
    }
    json_string_length(json).unwrap_or(json.len())
}

/// Whether a number prints as it was written, both by a template, which prints as Python does, and
/// by serde_json.
fn keeps_its_spelling(text: &str) -> bool {
    text.parse::<Number>()
        .is_ok_and(|number| number.to_string() == text && template::dumps(&number.into()) == text)
}
