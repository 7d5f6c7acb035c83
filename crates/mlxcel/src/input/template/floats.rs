//! Floats as Python prints them. minijinja uses other exponents, or none.

use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Object, ObjectRepr, ValueKind};

/// Deeper than any schema. A namespace can hold itself.
const MAX_DEPTH: usize = 32;

pub(super) fn spell(value: f64) -> String {
    // Rust turns to an exponent where Python does, but gives it no sign and no second digit.
    let text = format!("{value:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

/// `value`, ready to be printed.
pub(super) fn printable(value: &Value) -> Value {
    replace(value, MAX_DEPTH).unwrap_or_else(|| value.clone())
}

/// `None` if `value` prints rightly as it is.
fn replace(value: &Value, depth: usize) -> Option<Value> {
    let depth = depth.checked_sub(1)?;
    let replace_all = |items: Vec<Value>| {
        let replaced: Vec<_> = items.iter().map(|item| replace(item, depth)).collect();
        let is_changed = replaced.iter().any(Option::is_some);
        is_changed.then(|| replaced.into_iter().zip(items).map(|(new, old)| new.unwrap_or(old)))
    };
    match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            let spelt = spell(f64::try_from(value.clone()).ok()?);
            spelt.contains(['e', 'n']).then(|| Value::from_object(Spelt(spelt)))
        }
        ValueKind::Seq => Some(replace_all(value.try_iter().ok()?.collect())?.collect()),
        ValueKind::Map => {
            let (keys, values): (Vec<_>, Vec<_>) = value.as_object()?.try_iter_pairs()?.unzip();
            Some(Value::from_pairs(keys.into_iter().zip(replace_all(values)?)))
        }
        _ => None,
    }
}

#[derive(Debug)]
struct Spelt(String);

impl Object for Spelt {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
