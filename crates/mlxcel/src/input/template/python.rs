//! Where minijinja differs from the Jinja environment that transformers builds.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};

/// Instructions that a template may run: about a second's worth.
const FUEL: u64 = 30_000_000;

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(method);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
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

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Python rounds a half to the even neighbour.
fn round(value: Value, digits: Option<i32>) -> Result<Value, Error> {
    if value.is_integer() {
        return Ok(value);
    }
    let scale = 10_f64.powi(digits.unwrap_or(0));
    Ok(((f64::try_from(value)? * scale).round_ties_even() / scale).into())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("`{format}` is not a time format")))?;
    Ok(text)
}

/// The methods of Python's `str` that minijinja-contrib lacks, then those that it has.
fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let text = value.as_str().filter(|_| value.kind() == ValueKind::String);
    let argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    Ok(match (text, name) {
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "partition" | "rpartition") => {
            let separator = argument()?;
            let (halves, unsplit) = if name == "partition" {
                (text.split_once(separator), [text, "", ""])
            } else {
                (text.rsplit_once(separator), ["", "", text])
            };
            Value::from_iter(halves.map_or(unsplit, |(before, after)| [before, separator, after]))
        }
        (Some(text), "rsplit") => {
            let (separator, most): (&str, Option<usize>) = from_args(arguments)?;
            let parts: Vec<&str> = text
                .rsplitn(most.map_or(usize::MAX, |most| most.saturating_add(1)), separator)
                .collect();
            parts.into_iter().rev().collect()
        }
        // Python counts characters where minijinja-contrib counts bytes.
        (Some(text), "find" | "rfind") if arguments.len() == 1 => {
            let found =
                if name == "find" { text.find(argument()?) } else { text.rfind(argument()?) };
            found.map_or(-1, |at| text[..at].chars().count() as i64).into()
        }
        _ => {
            return minijinja_contrib::pycompat::unknown_method_callback(
                state, value, name, arguments,
            );
        }
    })
}
