//! Chat templates, rendered as transformers renders them.

mod environment;
mod files;
mod filters;
#[cfg(test)]
mod jinja;
mod json;
mod lists;
mod printing;
mod strings;
mod text_filters;
mod wrapping;

use std::io;

use minijinja::value::Serde;
use mlxcel_base::{Error, ErrorKind, Result};
use serde_json::{Map, Value};

pub use environment::TIME_VARIABLE;
pub use files::{Templates, template_in};
pub(crate) use json::dumps;

/// Renders the Jinja template `source` with `variables`.
pub(crate) fn render(source: &str, variables: Map<String, Value>) -> Result<String> {
    let source = environment::translate(source);
    let mut text = Bounded(Vec::new());
    let rendered = environment::environment().and_then(|mut environment| {
        environment.add_filter("tojson", json::tojson);
        environment
            .template_from_str(&source)?
            .render_captured_to(Serde(variables), &mut text)
            .map(drop)
    });
    let rendered = rendered.map(|()| String::from_utf8_lossy(&text.0).into_owned());
    rendered.map_err(|error| {
        let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
        let cause = match error.kind() {
            minijinja::ErrorKind::OutOfFuel | minijinja::ErrorKind::WriteFailure => {
                "it does not end".into()
            }
            kind => error.detail().map_or(kind.to_string(), String::from),
        };
        Error::new(ErrorKind::Template, format!("the chat template failed{line}: {cause}"))
    })
}

/// A buffer that fails before a runaway template fills the memory.
struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const MAX_BYTES: usize = 256 << 20;
        if self.0.len() + bytes.len() > MAX_BYTES {
            Err(io::ErrorKind::OutOfMemory.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
