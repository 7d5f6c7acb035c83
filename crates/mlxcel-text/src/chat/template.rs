//! One chat template, and a conversation as the variables that it is rendered with.

use std::collections::BTreeMap;

use mlxcel_base::{Error, ErrorKind, Result};
use mlxcel_media::MediaKind;
use serde_json::{Map, Value, json};

use super::conversation::Chat;
use super::message::{Content, Message, Part};
use crate::template::{self, Templates};

/// The marker of each kind of media that a model takes.
pub(crate) type Markers = BTreeMap<MediaKind, String>;

/// How a template wants a message's content.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ContentForm {
    /// One string, with a marker for each image, video or recording.
    Marked(Markers),
    /// A list of parts. With `always`, a plain string becomes a list too. The kinds of media that are
    /// `unknown` to the template become text parts with their markers.
    Parts { always: bool, unknown: Markers },
}

/// The Jinja template that renders one chat.
#[derive(Clone, Copy)]
pub(crate) struct ChatTemplate<'a> {
    pub source: &'a str,
    /// `bos_token`, `eos_token` and the other named tokens, which the template gets as variables.
    pub named_tokens: &'a Map<String, Value>,
    /// Whether this is the model's separate template for chats with tools, which is never rendered
    /// without any.
    pub is_for_tools: bool,
}

impl<'a> ChatTemplate<'a> {
    /// The template for `chat`: the one that it carries, or its adapter's, or else one of the
    /// model's `templates`.
    pub fn choose(chat: &'a Chat, templates: &'a Templates) -> Result<Self> {
        let Templates { default, tool_use, named_tokens } =
            chat.templates.as_deref().unwrap_or(templates);
        let for_tools =
            tool_use.as_ref().filter(|_| chat.tools.is_some() && chat.template.is_none());
        let template =
            for_tools.or(chat.template.as_ref()).or(default.as_ref()).ok_or_else(|| {
                Error::new(
                    ErrorKind::Template,
                    "this model has no chat template; supply one, or prompt it with plain text",
                )
            })?;
        Ok(Self { source: template, named_tokens, is_for_tools: for_tools.is_some() })
    }

    /// Renders `chat` with no fitting. The field `chat.template` is not looked at.
    pub fn render(self, chat: &Chat, form: &ContentForm) -> Result<String> {
        let messages = chat.messages.iter().map(|message| describe(message, form));
        let mut variables = self.named_tokens.clone();
        variables.insert("add_generation_prompt".into(), true.into());
        variables.insert("documents".into(), Value::Null);
        variables.insert("tools".into(), chat.tools.clone().into());
        variables.insert("messages".into(), messages.collect::<Result<_>>()?);
        variables.extend(chat.variables.clone());
        template::render(self.source, variables)
    }
}

/// `message` as the template sees it.
fn describe(message: &Message, form: &ContentForm) -> Result<Value> {
    let content = match (&message.content, form) {
        (content, _) if content.is_empty() && !message.fields.contains_key("content") => {
            Value::Null
        }
        (Content::Text(text), ContentForm::Parts { always: true, .. }) => {
            json!([{"type": "text", "text": text}])
        }
        (Content::Text(text), _) => text.as_str().into(),
        (Content::Parts(parts), _) => {
            // A reasoning part exists only if the template wants one, and then the content must
            // stay a list.
            let has_reasoning = matches!(parts.first(), Some(Part::Thinking(_)));
            let form = if has_reasoning && !message.has_media() {
                &ContentForm::Parts { always: false, unknown: Markers::new() }
            } else {
                form
            };
            let parts: Vec<Value> =
                parts.iter().map(|part| describe_part(part, form)).collect::<Result<_>>()?;
            match form {
                ContentForm::Parts { .. } => parts.into(),
                _ => parts.iter().filter_map(Value::as_str).collect::<String>().into(),
            }
        }
    };
    let mut fields = message.fields.clone();
    fields.insert("role".into(), message.role().into());
    fields.insert("content".into(), content);
    Ok(fields.into())
}

fn describe_part(part: &Part, form: &ContentForm) -> Result<Value> {
    let as_text = |text: &String| describe_part(&Part::text(text.clone()), form);
    let unreadable = |kind| {
        Error::input(format!("a message has a part of type `{kind}`, which cannot be shown"))
    };
    match (part, form) {
        (Part::Text { text, fields }, ContentForm::Parts { .. }) => {
            let mut fields = fields.clone();
            fields.insert("text".into(), text.as_str().into());
            Ok(fields.into())
        }
        (Part::Text { text, .. }, _) => Ok(text.as_str().into()),
        (Part::Thinking(text), _) => Ok(json!({"type": "thinking", "thinking": text})),
        (Part::Media(part), ContentForm::Parts { unknown, .. }) => {
            unknown.get(&part.kind).map_or_else(|| Ok(json!({"type": part.kind.name()})), as_text)
        }
        (Part::Media(part), ContentForm::Marked(markers)) => {
            let marker = markers.get(&part.kind).ok_or_else(|| unreadable(&part.type_name))?;
            Ok(format!("{marker}\n").into())
        }
        (Part::ToolReference { name, .. }, _) => as_text(name),
        (Part::Unreadable { kind, .. }, _) => Err(unreadable(kind)),
        (Part::Malformed, _) => {
            Err(Error::input(r#"a part of a message must look like {"type": "text", "text": "…"}"#))
        }
    }
}
