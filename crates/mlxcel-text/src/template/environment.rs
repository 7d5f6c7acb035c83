//! A minijinja environment that behaves like the Jinja environment of transformers.

use std::fmt::Write;

use chrono::{DateTime, Local};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, State, Value};

use super::printing::as_text;
use super::strings::{self, invalid};
use super::{filters, lists, text_filters};

/// The variable that fixes the time that a template sees, in seconds since 1970.
pub const TIME_VARIABLE: &str = "mlxcel_time";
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
    filters::register(&mut environment);
    text_filters::register(&mut environment);
    environment.set_formatter(|output, state, value| {
        minijinja::escape_formatter(output, state, &as_text(value))
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        !value.is_none() && (value.is_undefined() || value.len().is_some())
    });
    Ok(environment)
}

/// Rewrites what minijinja cannot parse. Line numbers stay the same, for error messages.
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

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let fixed = state
        .lookup(TIME_VARIABLE)
        .and_then(|seconds| DateTime::from_timestamp(seconds.as_i64()?, 0));
    let now = fixed.map_or_else(|| Local::now().fixed_offset(), |time| time.fixed_offset());
    let mut text = String::new();
    write!(text, "{}", now.format(format))
        .map_err(|_| invalid(format!("`{format}` is not a time format")))?;
    Ok(text)
}
