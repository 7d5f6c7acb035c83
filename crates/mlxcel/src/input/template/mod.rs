//! Chat templates, rendered as transformers renders them.

mod floats;
mod json;
mod python;
mod strings;

use std::io;
use std::path::Path;

use minijinja::value::Serde;
use mlxcel_core::{Config, Error, ErrorKind, Result, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::input::message::Form;
use crate::{Chat, Message};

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
        Ok(Self(match stored {
            Some(Stored::One(template)) => vec![Named { name: "default".into(), template }],
            Some(Stored::Many(templates)) => templates,
            None => Vec::new(),
        }))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The template that renders `chat`.
    pub fn source<'a>(&'a self, chat: &'a Chat) -> Result<&'a str> {
        let named = |name: &str| {
            self.0
                .iter()
                .find(|template| template.name == name)
                .map(|named| named.template.as_str())
        };
        let own = chat.tools.as_ref().and_then(|_| named("tool_use")).or(named("default"));
        chat.template.as_deref().or(own).ok_or_else(|| {
            Error::new(
                ErrorKind::Template,
                "this model has no chat template; supply one, or prompt it with plain text",
            )
        })
    }

    /// What the template of `chat` writes after the last message, to open the assistant's turn.
    pub fn generation_prompt(
        &self,
        chat: &Chat,
        special_tokens: &Map<String, Value>,
        image_marker: Option<&str>,
    ) -> Result<String> {
        let mut probe = Chat::new([Message::user("a")]);
        probe.template = Some(self.source(chat)?.into());
        probe.variables.clone_from(&chat.variables);
        let opened = self.render(&probe, special_tokens, image_marker)?;
        probe.variables.insert("add_generation_prompt".into(), false.into());
        let history = self.render(&probe, special_tokens, image_marker)?;
        let shared = opened.chars().zip(history.chars()).take_while(|(a, b)| a == b).count();
        Ok(opened.chars().skip(shared).collect())
    }

    /// `image_marker` is `None` for a model that reads only text.
    pub fn render(
        &self,
        chat: &Chat,
        special_tokens: &Map<String, Value>,
        image_marker: Option<&str>,
    ) -> Result<String> {
        if chat.messages.is_empty() {
            return Err(Error::input("the conversation has no messages"));
        }
        let source = self.source(chat)?;
        // A template that expects parts drops a string without a word, and the reverse prints a list.
        let knows_images = ["'image'", "\"image\""].iter().any(|name| source.contains(name));
        let form = match image_marker {
            None => Form::Text,
            Some(_) if knows_images => Form::Parts { always: !source.contains(" string") },
            Some(marker) => Form::Marked(marker),
        };
        let mut variables = special_tokens.clone();
        variables.insert("add_generation_prompt".into(), true.into());
        variables.insert("documents".into(), Value::Null);
        variables.insert("tools".into(), chat.tools.clone().into());
        variables.insert(
            "messages".into(),
            chat.messages.iter().map(|message| message.render(form)).collect::<Result<_>>()?,
        );
        variables.extend(chat.variables.clone());
        render(source, variables)
    }
}

fn render(source: &str, variables: Map<String, Value>) -> Result<String> {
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
