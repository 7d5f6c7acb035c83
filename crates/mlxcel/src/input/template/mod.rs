//! Chat templates, rendered as transformers renders them.

mod floats;
mod json;
mod lists;
mod python;
mod strings;

use std::io;
use std::path::Path;

use minijinja::value::Serde;
use mlxcel_core::{Config, Error, ErrorKind, Result, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Chat;
pub(crate) use json::dumps;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// A model's chat templates. Most have one; some have another for tools.
pub(crate) struct Templates(Vec<Named>);

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template or a list of named ones")]
enum Stored {
    One(String),
    Many(Vec<Named>),
}

impl Stored {
    fn into_named(self) -> Vec<Named> {
        match self {
            Self::One(template) => vec![Named { name: DEFAULT.into(), template }],
            Self::Many(templates) => templates,
        }
    }
}

/// The template in a file's text: Jinja itself, or JSON with a `chat_template`.
pub fn template_in(text: String) -> Result<String> {
    let Ok(Value::Object(mut fields)) = serde_json::from_str(&text) else {
        return Ok(text);
    };
    let stored = fields.remove("chat_template").and_then(|stored| Stored::deserialize(stored).ok());
    let templates = Templates(stored.map_or(Vec::new(), Stored::into_named));
    if templates.0.len() > 1 {
        let names: Vec<&str> = templates.0.iter().map(|named| named.name.as_str()).collect();
        let names = names.join(", ");
        return Err(Error::input(format!(
            "it has several ({names}); save one as a file of its own"
        )));
    }
    let template = templates.0.into_iter().next().map(|named| named.template);
    template.ok_or_else(|| Error::input("it is JSON, and has no `chat_template`"))
}

impl Templates {
    /// `settings` is `tokenizer_config.json`, which a template file overrides.
    pub fn read(folder: &Path, settings: &Config) -> Result<Self> {
        let file = folder.join("chat_template.jinja");
        let stored = if file.exists() {
            Some(Stored::One(read_text(file)?))
        } else {
            let processor = Config::read_if_present(&folder.join("chat_template.json"))?;
            processor.optional("chat_template")?.or(settings.optional("chat_template")?)
        };
        let mut templates = stored.map_or(Vec::new(), Stored::into_named);
        for name in [DEFAULT, TOOL_USE] {
            let file = folder.join(format!("additional_chat_templates/{name}.jinja"));
            if file.exists() {
                templates.insert(0, Named { name: name.into(), template: read_text(file)? });
            }
        }
        Ok(Self(templates))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The template that renders `chat`.
    pub fn source<'a>(&'a self, chat: &'a Chat) -> Result<&'a str> {
        chat.template.as_deref().or(self.choose(chat.tools.is_some())).ok_or_else(|| {
            Error::new(
                ErrorKind::Template,
                "this model has no chat template; supply one, or prompt it with plain text",
            )
        })
    }

    fn choose(&self, has_tools: bool) -> Option<&str> {
        let find = |name: &str| self.0.iter().find(|template| template.name == name);
        Some(&find(TOOL_USE).filter(|_| has_tools).or(find(DEFAULT))?.template)
    }
}

pub(crate) fn render(source: &str, variables: Map<String, Value>) -> Result<String> {
    let source = python::translate(source);
    let mut text = Bounded(Vec::new());
    let rendered = python::environment().and_then(|mut environment| {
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

/// Output that fails before a runaway template fills the memory.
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
