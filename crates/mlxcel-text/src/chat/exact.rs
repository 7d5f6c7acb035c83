//! Parses a conversation's JSON without rounding the numbers that the model is to see.

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::marks::NumberSpellings;
use super::message::is_data;

/// Deserialises JSON that holds messages of any of the APIs, and keeps the digits of long numbers.
///
/// A [`Value`] cannot hold an id of 25 digits. So a call's arguments or a tool's result with such a
/// number become a string of their exact JSON.
pub struct ExactJson<T = Value>(pub T);

impl<'de, T: DeserializeOwned> Deserialize<'de> for ExactJson<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        parse(json.get()).and_then(serde_json::from_value).map(Self).map_err(D::Error::custom)
    }
}

fn parse(json: &str) -> serde_json::Result<Value> {
    let mut numbers = NumberSpellings::only_long();
    let Some(mut value) = numbers.parse(json) else {
        return serde_json::from_str(json);
    };
    if !numbers.is_empty() {
        restore(&mut value, &numbers)?;
    }
    Ok(value)
}

/// Puts the original numbers back in place of their stand-ins.
fn restore(value: &mut Value, numbers: &NumberSpellings) -> serde_json::Result<()> {
    match value {
        Value::Number(number) => *value = numbers.restore(number.to_string()).parse()?,
        Value::Array(items) => items.iter_mut().try_for_each(|item| restore(item, numbers))?,
        Value::Object(fields) => {
            let text = |name: &str| fields.get(name).and_then(Value::as_str).unwrap_or_default();
            let is_call = !text("name").is_empty() || text("type").ends_with("_call");
            let is_result = matches!(text("role"), "tool" | "function")
                || text("type") == "tool_result"
                || text("type") == "function_call_output";
            for (name, field) in fields {
                let is_shown_as_json = match name.as_str() {
                    "arguments" | "args" | "input" => is_call,
                    "content" | "output" => is_result && is_data(field),
                    _ => false,
                };
                if !is_shown_as_json {
                    restore(field, numbers)?;
                    continue;
                }
                let json = field.to_string();
                let exact = numbers.restore(json.clone());
                if exact != json {
                    *field = exact.into();
                }
            }
        }
        _ => {}
    }
    Ok(())
}
