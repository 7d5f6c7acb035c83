//! The type of an argument that is written as bare text.
//!
//! A value has the type that it looks like, unless the tool's schema allows only a string. If the
//! tags say whether it is a string, they are believed as far as the schema allows.

use serde_json::{Map, Value, json};

use super::literal::whole_value;
use super::parameters::{Compare, Parameters};
use crate::formats::{JSON, PYTHON};
use crate::json_schema::is_combined;

/// The words that are not strings. Templates write them as JSON does, or as Python does.
const WORDS: [&str; 6] = ["true", "false", "null", "True", "False", "None"];

/// What the tags around a value say of its type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Label {
    Absent,
    String,
    Json,
}

/// Whether the argument `key` must be a string, whatever follows its `beginning`. A string can be
/// streamed at once. `beginning` has no leading white space.
pub(super) fn can_only_be_string(beginning: &str, key: &str, parameters: Parameters) -> bool {
    let example = match beginning {
        "" => return false,
        "[" => json!([]),
        "{" => json!({}),
        "-" | "0" | "1" | "2" | "3" | "4" | "5" | "6" | "7" | "8" | "9" => json!(0),
        // The schema was consulted at the first character, and left the type open.
        _ if beginning.starts_with(|c: char| "[{-".contains(c) || c.is_ascii_digit()) => {
            return false;
        }
        _ => {
            return !WORDS.iter().any(|word| {
                word.starts_with(beginning)
                    || beginning.starts_with(word) && beginning.ends_with(char::is_whitespace)
            });
        }
    };
    !allows(example, key, parameters) && may_be_string(key, parameters)
}

pub(super) fn may_be_string(key: &str, parameters: Parameters) -> bool {
    allows(json!(""), key, parameters)
}

fn allows(example: Value, key: &str, parameters: Parameters) -> bool {
    parameters.allow(Map::from_iter([(key.into(), example)]), Compare::Types)
}

/// The JSON for the bare `text` of the argument `key`. The `earlier` arguments may choose among the
/// schema's alternatives.
pub(super) fn json_of(
    text: &str,
    label: Label,
    key: &str,
    parameters: Parameters,
    earlier: impl FnOnce() -> Map<String, Value>,
) -> String {
    let json = (label == Label::Json).then(|| whole_value(text, &JSON)).flatten();
    if let Some(quoted) = json.filter(|json| json.starts_with('"')) {
        return quoted;
    }
    let string = Value::from(text);
    let typed = whole_value(text, &PYTHON).filter(|json| !json.starts_with('"'));
    let Some((value, json)) = typed.and_then(|json| Some((json.parse::<Value>().ok()?, json)))
    else {
        return string.to_string();
    };
    let which_fit = |others: Map<String, Value>| {
        [&value, &string].map(|reading| {
            let mut arguments = others.clone();
            arguments.insert(key.into(), reading.clone());
            parameters.allow(arguments, Compare::Values)
        })
    };
    let fitting = match which_fit(Map::new()) {
        [true, true] if is_combined(parameters.0) => which_fit(earlier()),
        fitting => fitting,
    };
    if fitting == [false, true] { string.to_string() } else { json }
}
