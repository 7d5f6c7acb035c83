//! JSON that may have comments and trailing commas.

use mlxcel_base::replace_non_finite;
use serde::de::DeserializeOwned;

/// `text` as plain JSON, in which numbers keep their digits. A `NaN`, which is how data frames
/// write a missing value, is null.
pub fn plain(text: &str) -> String {
    let text = text.trim_end();
    let fenced = text.trim_start().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    let text = fenced.map_or(text, |inner| inner.trim_start_matches(char::is_alphabetic));
    let mut plain = replace_non_finite(text);
    // If stripping fails, return the text as it is: the parser gives a better error.
    json_strip_comments::strip(&mut plain).map_or_else(|_| text.into(), |()| plain)
}

pub fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(&plain(text))
}
