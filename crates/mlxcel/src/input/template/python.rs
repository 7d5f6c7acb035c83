//! Where minijinja differs from the Jinja environment that transformers builds.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, StringInput};
use minijinja::{Environment, Error, State, Value, filters};

use super::floats::printable;
use super::lists;
use super::strings::{self, invalid};

/// Instructions that a template may run: about a second's worth.
const FUEL: u64 = 30_000_000;

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(strings::method);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("namespace", lists::namespace);
    environment.add_function("strftime_now", strftime_now);
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| {
            if value.is_undefined() { Ok(0) } else { filters::length(value) }
        });
    }
    environment.add_filter("items", |value: &Value| {
        if value.is_undefined() {
            Ok(Value::from(Vec::<Value>::new()))
        } else {
            filters::items(value)
        }
    });
    environment.add_filter("wordcount", |text: &str| {
        text.split(|character: char| !character.is_alphanumeric() && character != '_')
            .filter(|word| !word.is_empty())
            .count()
    });
    // Jinja's conversions give zero, not an error, for what is no number.
    environment.add_filter(
        "int",
        |state: &State, value: &Value, default: Option<Value>, base, options| {
            filters::int(state, value, default, base, options).unwrap_or(0.into())
        },
    );
    environment.add_filter(
        "float",
        |state: &State, value: &Value, default: Option<Value>, options| {
            filters::float(state, value, default, options).unwrap_or(0.0.into())
        },
    );
    environment.add_filter("round", round);
    for name in ["e", "escape"] {
        environment.add_filter(name, strings::escape);
    }
    environment.add_filter("center", strings::center);
    environment.add_filter("truncate", strings::truncate);
    environment.add_filter("striptags", minijinja_contrib::filters::striptags);
    environment.set_formatter(|output, state, value| {
        minijinja::escape_formatter(output, state, &printable(value))
    });
    environment.add_filter("string", |value: &Value| printable(value).to_string());
    environment.add_filter(
        "join",
        |state: &mut State,
         value: &Value,
         joiner: Option<StringInput>,
         attribute: Option<&str>,
         options| { filters::join(state, &printable(value), joiner, attribute, options) },
    );
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        !value.is_none() && (value.is_undefined() || value.len().is_some())
    });
    Ok(environment)
}

/// Rewrites what minijinja cannot parse, keeping every line where it is.
pub(super) fn translate(source: &str) -> String {
    // transformers' `generation` block marks text for training, and renders it unchanged.
    let rewrite = |piece: &str| match piece
        .split_once("%}")
        .map(|(tag, _)| tag.trim_matches(['-', '+']).trim())
    {
        Some("generation") => piece.replacen("generation", "with", 1),
        Some("endgeneration") => piece.replacen("endgeneration", "endwith", 1),
        _ => piece.to_owned(),
    };
    source.replace("\r\n", "\n").replace('\r', "\n").split_inclusive("{%").map(rewrite).collect()
}

/// Python rounds a half to the even neighbour, and by the float's exact value.
fn round(
    value: Value,
    digits: Option<i32>,
    method: Option<&str>,
    options: Kwargs,
) -> Result<Value, Error> {
    let digits = digits.or(options.get("precision")?).unwrap_or(0);
    let method = method.or(options.get("method")?).unwrap_or("common");
    options.assert_all_used()?;
    if value.is_integer() && digits >= 0 && method == "common" {
        return Ok(value);
    }
    let value = f64::try_from(value)?;
    let scale = 10_f64.powi(digits);
    Ok(Value::from(match (method, u8::try_from(digits).map(usize::from)) {
        ("floor", _) => (value * scale).floor() / scale,
        ("ceil", _) => (value * scale).ceil() / scale,
        ("common", Ok(digits)) => format!("{value:.digits$}").parse().unwrap_or(value),
        ("common", Err(_)) => (value * scale).round_ties_even() / scale,
        _ => return Err(invalid("the method of round must be common, ceil or floor")),
    }))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("`{format}` is not a time format")))?;
    Ok(text)
}
