//! The characters that a schema allows a string, for formats that do not write it as JSON does.

use serde_json::{Map, Value};

use super::patterns::{search_pattern, terminal};
use crate::json_schema::STRING_KEYWORDS;

/// The values of `format` that llguidance enforces in JSON.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];
const DATE: &str = "([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)\
    |(0[13578]|1[02])-31)|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)";
const TIME: &str =
    r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const HOST: &str = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";

pub(super) fn is_known_format(format: &str) -> bool {
    FORMATS.contains(&format)
}

/// Whether `schema` allows any string.
pub(super) fn is_free(schema: &Map<String, Value>) -> bool {
    !STRING_KEYWORDS.iter().chain(&["format"]).any(|name| schema.contains_key(*name))
}

/// A Lark terminal for the characters of a string that fits `schema`. Each must also match the
/// pattern `character`.
pub(super) fn characters(schema: &Map<String, Value>, character: &str) -> String {
    let count = |keyword: &str| schema.get(keyword).and_then(Value::as_u64);
    let text = |keyword: &str| schema.get(keyword).and_then(Value::as_str);
    let longest = count("maxLength").map_or(String::new(), |count| count.to_string());
    let mut patterns =
        vec![format!("(?s:{character}){{{},{longest}}}", count("minLength").unwrap_or(0))];
    patterns.extend(text("pattern").and_then(search_pattern));
    patterns.extend(text("format").and_then(pattern_of_format));
    let terminals = patterns.iter().map(|pattern| terminal(pattern));
    format!("({})", Vec::from_iter(terminals).join(" & "))
}

/// A pattern for the usual ways to write `format`. For `ipv6`, that leaves out `::`.
fn pattern_of_format(format: &str) -> Option<String> {
    Some(match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => {
            let time = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
            format!(
                "P([0-9]+W|{time}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({time})?)"
            )
        }
        "email" => format!(r"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{HOST}(\.{HOST})+"),
        "hostname" => format!(r"{HOST}(\.{HOST})*"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => "[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){7}".into(),
        "uri" => {
            let rest = "([a-zA-Z0-9._~!$&()*+,;=:@/?-]|%[0-9a-fA-F]{2})*";
            format!("[a-zA-Z][a-zA-Z0-9+.-]*:{rest}(#{rest})?")
        }
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        _ => return None,
    })
}
