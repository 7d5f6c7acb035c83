//! One turn of a conversation.

mod content;
mod media;
mod part;
mod spellings;

use mlxcel_audio::Recording;
use mlxcel_base::{Error, Result};
use mlxcel_image::Image;
use mlxcel_media::{Media, MediaKind, Video};
use serde::Deserialize;
use serde_json::{Map, Value};

use self::content::BREAK;
use self::spellings::{REASONING_FIELDS, reasoning_in, respell};
use crate::footprint;

pub(crate) use content::{Content, Position};
pub(crate) use media::{MediaPart, MediaSource};
pub(crate) use part::Part;
pub(crate) use spellings::{is_data, take_cache_mark};

/// Fields that are dropped if they are null or empty. Clients send back every field that a reply
/// can have, and templates test only whether a field is present.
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

/// One turn of a conversation.
///
/// As JSON it is an object with a `role`, and the template sees all its fields. Its `content` is a
/// string or a list of parts, in which an image, a video or a recording is a data URL or base64, as in
/// OpenAI's API. Nothing that a message names is ever fetched or opened.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "Map<String, Value>")]
pub struct Message {
    pub(crate) role: Role,
    pub(crate) content: Content,
    /// Every field of the JSON, in its order. `role` and `content` are null here, only to keep
    /// their places. If `content` is absent here, the template gets null for empty content.
    pub(crate) fields: Map<String, Value>,
    /// The positions that the client marked for caching, where later prompts are likely to diverge.
    pub(crate) cache_points: Vec<Position>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Role {
    System,
    /// OpenAI's newer name for the system role.
    Developer,
    User,
    Assistant,
    Tool,
    /// A role that only some templates know, such as `ipython`.
    Other(String),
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

    /// Adds an image. It fills the first image part that lacks one. If there is no such part, it
    /// goes after any images that open the message, and before the text.
    #[must_use]
    pub fn with_image(self, image: Image) -> Self {
        self.with_media(Media::Image(image))
    }

    /// Adds a video, as [`Self::with_image`] adds an image. The model gets frames, and no sound.
    #[must_use]
    pub fn with_video(self, video: Video) -> Self {
        self.with_media(Media::Video(video))
    }

    /// Adds a recording, as [`Self::with_image`] adds an image.
    #[must_use]
    pub fn with_audio(self, recording: Recording) -> Self {
        self.with_media(Media::Audio(recording))
    }

    /// Adds an image, a video or a recording. It fills the first part of its kind that lacks one. If
    /// there is no such part, it goes after any media that open the message, and before the text.
    #[must_use]
    pub fn with_media(mut self, media: Media) -> Self {
        let parts = self.content.parts_mut();
        let awaits = |part: &Part| part.media().is_some_and(|part| part.awaits(media.kind()));
        let awaiting = parts.iter().position(awaits);
        let attached = Part::Media(MediaPart::attached(media));
        match awaiting {
            Some(place) => parts[place] = attached,
            None => parts.insert(parts.iter().map_while(Part::media).count(), attached),
        }
        self
    }

    /// Who speaks.
    pub fn role(&self) -> &str {
        self.role.name()
    }

    /// Whether the role is `system`, or `developer`, which is OpenAI's newer name for it.
    pub fn is_system(&self) -> bool {
        matches!(self.role, Role::System | Role::Developer)
    }

    /// Whether an image part still waits for [`Self::with_image`].
    pub fn lacks_image(&self) -> bool {
        self.lacks(MediaKind::Image)
    }

    /// Whether a part of this kind still waits for [`Self::with_media`].
    pub fn lacks(&self, kind: MediaKind) -> bool {
        self.media().any(|part| part.awaits(kind))
    }

    /// Whether the message has any image part.
    pub fn has_images(&self) -> bool {
        self.media().any(|part| part.kind == MediaKind::Image)
    }

    /// Whether the message has any part that is an image, a video or a recording.
    pub fn has_media(&self) -> bool {
        self.media().next().is_some()
    }

    /// The arguments of the message's tool calls that are still JSON inside a string.
    pub fn unparsed_arguments(&self) -> impl Iterator<Item = &str> {
        self.tool_calls().iter().filter_map(|call| call["function"]["arguments"].as_str())
    }

    /// Joins neighbouring text parts as paragraphs. This is for APIs whose parts are separate
    /// blocks, which must not run together.
    #[must_use]
    pub fn in_paragraphs(mut self) -> Self {
        let starts = self.content.join_paragraphs();
        for point in &mut self.cache_points {
            let start = starts[point.part];
            *point = Position { part: start.part, byte: start.byte + point.byte };
        }
        self
    }

    pub(crate) fn with_fields(mut self, fields: Map<String, Value>) -> Self {
        self.fields.extend(fields);
        self
    }

    pub(crate) fn new(role: Role, text: String) -> Self {
        let fields = ["role", "content"].map(|name| (name.to_owned(), Value::Null));
        Self {
            role,
            content: Content::Text(text),
            fields: Map::from_iter(fields),
            cache_points: Vec::new(),
        }
    }

    pub(crate) fn media(&self) -> impl Iterator<Item = &MediaPart> {
        let parts = match &self.content {
            Content::Text(_) => &[][..],
            Content::Parts(parts) => parts,
        };
        parts.iter().filter_map(Part::media)
    }

    /// Whether this is the user's message, and says anything in words.
    pub(crate) fn has_users_text(&self) -> bool {
        let has_words = |text: &str| !text.trim().is_empty();
        self.role == Role::User
            && match &self.content {
                Content::Text(text) => has_words(text),
                Content::Parts(parts) => parts.iter().filter_map(Part::as_text).any(has_words),
            }
    }

    /// The message's reasoning, from whichever field holds it.
    pub(crate) fn reasoning(&self) -> Option<String> {
        REASONING_FIELDS.iter().find_map(|name| reasoning_in(self.fields.get(*name)?))
    }

    /// Merges the same speaker's next message into this one.
    pub(crate) fn append(&mut self, mut next: Self) {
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

    /// About the memory that the message holds, without attached media.
    pub(crate) fn bytes(&self) -> usize {
        let of_part = |part: &Part| match part {
            Part::Text { text, fields } => text.len() + footprint::of_map(fields),
            Part::Media(MediaPart { source: MediaSource::Url { url, .. }, .. }) => url.len(),
            Part::Thinking(text) => text.len(),
            _ => 0,
        };
        let content = match &self.content {
            Content::Text(text) => text.len(),
            Content::Parts(parts) => {
                parts.iter().map(|part| size_of::<Part>() + of_part(part)).sum()
            }
        };
        size_of::<Self>() + content + footprint::of_map(&self.fields)
    }

    pub(crate) fn has_calls(&self) -> bool {
        !self.tool_calls().is_empty()
    }

    /// The message's tool calls. Each is an object, and so is its `function`.
    pub(crate) fn tool_calls(&self) -> &[Value] {
        self.fields.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn tool_calls_mut(&mut self) -> impl Iterator<Item = &mut Value> {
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
        let mut cache_points = Vec::new();
        let read_part = |(index, mut part)| {
            let is_marked = take_cache_mark(&mut part);
            let part = Part::read(part);
            cache_points.extend(is_marked.then(|| Position::after(index, &part)));
            part
        };
        let content = match fields.entry("content").or_insert(Value::Null).take() {
            Value::String(text) => Content::Text(text),
            Value::Array(parts) if parts.is_empty() => Content::Text(String::new()),
            Value::Array(parts) => {
                Content::Parts(parts.into_iter().enumerate().map(read_part).collect())
            }
            Value::Null if may_be_empty => Content::Text(String::new()),
            _ => {
                return Err(Error::input(
                    "a message needs a `content` that is a string or a list of parts",
                ));
            }
        };
        let mut is_marked =
            fields.shift_remove("cache_control").is_some_and(|mark| !mark.is_null());
        let mut message = Self { role, content, fields, cache_points };
        message.tool_calls_mut().for_each(|call| is_marked |= take_cache_mark(call));
        message.cache_points.extend(is_marked.then(|| message.content.end()));
        Ok(message)
    }
}
