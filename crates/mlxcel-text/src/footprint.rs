//! Estimates of the memory that a request's texts and JSON hold while it waits.

use serde_json::{Map, Value};

/// What the allocator adds to a block.
const OVERHEAD: usize = 16;

/// The memory of a string in a list.
pub fn of_string(text: &str) -> usize {
    size_of::<String>() + text.len() + OVERHEAD
}

/// The memory of a JSON value.
pub fn of_value(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len() + OVERHEAD,
            Value::Array(items) => items.iter().map(of_value).sum::<usize>() + OVERHEAD,
            Value::Object(members) => of_map(members),
            _ => 0,
        }
}

/// The memory of a JSON object. Its table has room for at least three members, each with a hash and
/// an index.
pub(crate) fn of_map(members: &Map<String, Value>) -> usize {
    let spare = 3_usize.saturating_sub(members.len()) * size_of::<(String, Value)>();
    let of_member = |(key, value): (&String, &Value)| {
        size_of::<(String, u64, usize)>() + key.len() + OVERHEAD + of_value(value)
    };
    spare + members.iter().map(of_member).sum::<usize>() + 4 * OVERHEAD
}
