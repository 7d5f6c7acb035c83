//! The numbers that Python writes into JSON, and that JSON does not have.

use serde_json::Value;

/// Stands for `Infinity`. Cast to an `f32`, this number is infinite.
const HUGE: f64 = f64::MAX;

/// Replaces Python's bare `NaN` with `null`, and `Infinity` with a huge number, to make valid JSON.
pub fn replace_non_finite(mut text: &str) -> String {
    let finite = |bare: &str| bare.replace("Infinity", &format!("{HUGE:e}")).replace("NaN", "null");
    let mut replaced = String::with_capacity(text.len());
    while let Some(start) = text.find(['"', '/']) {
        let end = start + string_or_comment_length(&text[start..]).unwrap_or(text.len() - start);
        replaced += &finite(&text[..start]);
        replaced += &text[start..end];
        text = &text[end..];
    }
    replaced + &finite(text)
}

/// The length of the string or comment that `text` starts with, if there is one and it ends.
fn string_or_comment_length(text: &str) -> Option<usize> {
    if text.starts_with("//") {
        return text.find('\n');
    }
    if let Some(comment) = text.strip_prefix("/*") {
        return Some(comment.find("*/")? + "/**/".len());
    }
    json_string_length(text)
}

/// The bytes of the JSON string that `text` starts with, quotes included, if there is one and it ends.
pub fn json_string_length(text: &str) -> Option<usize> {
    let mut is_escaped = false;
    let length = text.strip_prefix('"')?.bytes().position(|byte| {
        let closes = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        closes
    })?;
    Some(length + r#""""#.len())
}

/// Turns `4.0` into 4, alone or in a list, since Python and many clients write one for the other.
pub fn plain_numbers(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(plain_numbers).collect(),
        Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
            Some(float) if float == float as i64 as f64 => (float as i64).into(),
            _ => number.into(),
        },
        value => value,
    }
}

/// Replaces `{"__float__": "Infinity"}`, as transformers 5 writes infinity, alone or in a list.
pub(crate) fn untag_infinities(value: &Value) -> Value {
    match (value, value["__float__"].as_str()) {
        (_, Some("Infinity")) => HUGE.into(),
        (_, Some("-Infinity")) => (-HUGE).into(),
        (Value::Array(items), _) => items.iter().map(untag_infinities).collect(),
        _ => value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_text_changes_beside_an_infinity(text in r#"(Infinity|NaN|["\\é ,]){0,8}"#) {
            let file = format!(r#"{{"a": {}, "b": Infinity, "c": {0}}}"#, json!(text));
            let fields: Value = serde_json::from_str(&replace_non_finite(&file)).unwrap();
            prop_assert_eq!(fields, json!({"a": text, "b": HUGE, "c": text}));
        }
    }
}
