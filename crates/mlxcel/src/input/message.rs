//! One turn of a conversation.

use mlxcel_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::part::{ImagePart, Part};
use super::spellings::{REASONING_FIELDS, reasoning_in, respell};
use crate::Image;

/// Clients send back every field that a reply can have, and templates test for their presence.
const OPTIONAL_FIELDS: [&str; 12] = [
    "annotations",
    "audio",
    "function_call",
    "images",
    "name",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "refusal",
    "thinking",
    "tool_call_id",
    "tool_calls",
];

/// What stands between two messages that become one.
const BREAK: &str = "\n\n";

/// One turn of a conversation.
///
/// As JSON it is an object with a `role`, and the template sees all its fields. Its `content` is a
/// string or a list of parts, in which an image is a data URL as in OpenAI's API. Nothing that a
/// message names is ever fetched or opened.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "Map<String, Value>")]
pub struct Message {
    pub(super) role: Role,
    pub(super) content: Content,
    /// In the order that they came in. `role` and `content` are null here, and keep their places.
    pub(super) fields: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Role {
    System,
    /// OpenAI's newer name for the system.
    Developer,
    User,
    Assistant,
    Tool,
    /// One of a template's own, such as `ipython`.
    Other(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Content {
    Text(String),
    Parts(Vec<Part>),
}

impl Role {
    fn from_name(name: &str) -> Self {
        match name.trim().to_lowercase().as_str() {
            "system" => Self::System,
            "developer" => Self::Developer,
            "user" | "human" => Self::User,
            "assistant" | "ai" | "bot" | "chatbot" | "gpt" | "model" => Self::Assistant,
            "tool" | "function" => Self::Tool,
            _ => Self::Other(name.into()),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Other(name) => name,
        }
    }
}

impl Content {
    /// Turns a plain text into a list of one part.
    pub fn parts_mut(&mut self) -> &mut Vec<Part> {
        match self {
            Self::Parts(parts) => parts,
            Self::Text(text) => {
                *self = Self::Parts(vec![Part::text(std::mem::take(text))]);
                self.parts_mut()
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::Parts(parts) => parts.iter().rev().all(|part| part.as_text() == Some("")),
        }
    }

    /// Adds to the last text rather than making a part, as some templates trim each part.
    pub fn push_str(&mut self, more: &str) {
        match self {
            Self::Text(text) => *text += more,
            Self::Parts(parts) => match parts.last_mut() {
                Some(Part::Text { text, .. }) => *text += more,
                _ => parts.push(Part::text(more.into())),
            },
        }
    }

    /// Adds `other` as a new paragraph.
    pub fn append(&mut self, other: Self) {
        if other.is_empty() {
            return;
        }
        if self.is_empty() {
            *self = other;
            return;
        }
        self.push_str(BREAK);
        match other {
            Self::Text(text) => self.push_str(&text),
            Self::Parts(parts) => {
                let mut parts = parts.into_iter().peekable();
                let first = parts.next_if(|part| matches!(part, Part::Text { .. }));
                if let Some(Part::Text { text, .. }) = first {
                    self.push_str(&text);
                }
                self.parts_mut().extend(parts);
            }
        }
    }

    /// Turns a list that has nothing but texts into one text.
    pub fn join_texts(&mut self) {
        if let Self::Parts(parts) = self
            && let Some(text) = parts.iter().map(Part::as_text).collect()
        {
            *self = Self::Text(text);
        }
    }

    pub fn surround(&mut self, before: &str, after: &str) {
        let part = |text: &str| (!text.is_empty()).then(|| Part::text(text.into()));
        match self {
            Self::Text(text) => *text = format!("{before}{text}{after}"),
            Self::Parts(parts) => {
                parts.splice(..0, part(before));
                parts.extend(part(after));
            }
        }
    }
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content.into())
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content.into())
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content.into())
    }

    /// Adds an image: for the first image part that has none, or else after the images that open
    /// the message and before its text.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        let parts = self.content.parts_mut();
        let attached = Part::Image(ImagePart::Attached(image));
        match parts.iter().position(|part| part.image().is_some_and(ImagePart::is_awaited)) {
            Some(place) => parts[place] = attached,
            None => parts.insert(parts.iter().map_while(Part::image).count(), attached),
        }
        self
    }

    /// Who speaks.
    pub fn role(&self) -> &str {
        self.role.name()
    }

    #[doc(hidden)]
    pub fn is_system(&self) -> bool {
        matches!(self.role, Role::System | Role::Developer)
    }

    /// Whether an image part still waits for [`Self::with_image`].
    #[doc(hidden)]
    pub fn lacks_image(&self) -> bool {
        self.images().any(ImagePart::is_awaited)
    }

    #[doc(hidden)]
    pub fn has_images(&self) -> bool {
        self.images().next().is_some()
    }

    /// The arguments of its calls that came as JSON inside a string.
    #[doc(hidden)]
    pub fn unparsed_arguments(&self) -> impl Iterator<Item = &str> {
        self.tool_calls().iter().filter_map(|call| call["function"]["arguments"].as_str())
    }

    pub(crate) fn with_fields(mut self, fields: Map<String, Value>) -> Self {
        self.fields.extend(fields);
        self
    }

    pub(super) fn new(role: Role, text: String) -> Self {
        let fields = ["role", "content"].map(|name| (name.to_owned(), Value::Null));
        Self { role, content: Content::Text(text), fields: Map::from_iter(fields) }
    }

    pub(super) fn images(&self) -> impl Iterator<Item = &ImagePart> {
        let parts = match &self.content {
            Content::Text(_) => &[][..],
            Content::Parts(parts) => parts,
        };
        parts.iter().filter_map(Part::image)
    }

    /// Its earlier reasoning, under whichever name it came.
    pub(super) fn reasoning(&self) -> Option<String> {
        REASONING_FIELDS.iter().find_map(|name| reasoning_in(self.fields.get(*name)?))
    }

    /// Takes in the next message of the same speaker.
    pub(super) fn append(&mut self, mut next: Self) {
        let reasoning = match (self.take_reasoning(), next.take_reasoning()) {
            (Some(first), Some(second)) => Some(first + BREAK + &second),
            (first, second) => first.or(second),
        };
        self.content.append(next.content);
        self.fields.extend(next.fields);
        self.fields.extend(reasoning.map(|text| ("reasoning_content".into(), text.into())));
    }

    fn take_reasoning(&mut self) -> Option<String> {
        let fields = REASONING_FIELDS.map(|name| self.fields.swap_remove(name));
        fields.into_iter().flatten().find_map(|field| match field {
            Value::String(text) if !text.is_empty() => Some(text),
            other => reasoning_in(&other),
        })
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.tool_calls().is_empty()
    }

    /// Each is an object, and so is its `function`.
    pub(super) fn tool_calls(&self) -> &[Value] {
        self.fields.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub(super) fn tool_calls_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
    }
}

impl TryFrom<Map<String, Value>> for Message {
    type Error = Error;

    fn try_from(mut fields: Map<String, Value>) -> Result<Self> {
        let role = match fields.get_mut("role").map(Value::take) {
            Some(Value::String(name)) => Role::from_name(&name),
            _ => return Err(Error::input("a message needs a `role` that is a string")),
        };
        let may_be_empty =
            matches!(role, Role::Assistant | Role::Tool) || fields.contains_key("tool_calls");
        fields.retain(|name, value| {
            let is_empty = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
            !(is_empty && OPTIONAL_FIELDS.contains(&name.as_str()))
        });
        respell(role.name(), &mut fields)?;
        let content = match fields.entry("content").or_insert(Value::Null).take() {
            Value::String(text) => Content::Text(text),
            Value::Array(parts) if parts.is_empty() => Content::Text(String::new()),
            Value::Array(parts) => Content::Parts(parts.into_iter().map(Part::read).collect()),
            Value::Null if may_be_empty => Content::Text(String::new()),
            _ => {
                return Err(Error::input(
                    "a message needs a `content` that is a string or a list of parts",
                ));
            }
        };
        Ok(Self { role, content, fields })
    }
}
