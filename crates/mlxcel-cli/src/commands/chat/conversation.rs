//! All that a chat remembers, whichever model answers.

use mlxcel::{Chat, Completion, MediaKind, Message, ReplyPart, Tokenizer};
use serde::ser::Error;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::attachment::Attachment;
use super::settings::Settings;

pub struct Conversation {
    /// The template, its variables and any tools. Its messages are in `entries`.
    pub frame: Chat,
    pub settings: Settings,
    pub entries: Vec<Entry>,
    /// How many entries after the system's no longer fit the context. They are still saved.
    pub forgotten: usize,
    /// The media that go with the next message.
    pub waiting: Vec<Attachment>,
}

/// A message, and what it was made from. A [`Message`] itself cannot be written down.
pub struct Entry {
    pub message: Message,
    source: Source,
}

enum Source {
    Json(Value),
    /// JSON from a file, in which numbers keep their digits.
    Loaded(Box<RawValue>),
    WithMedia(String, Vec<Attachment>),
}

impl Conversation {
    pub fn new(frame: Chat, settings: Settings) -> Self {
        Self { frame, settings, entries: Vec::new(), forgotten: 0, waiting: Vec::new() }
    }

    /// What the model is shown.
    pub fn chat(&self) -> Chat {
        let messages = self.entries.iter().map(|entry| &entry.message);
        let opening = messages.clone().take_while(|message| message.is_system());
        let recent = messages.skip(opening.clone().count() + self.forgotten);
        let mut chat = self.frame.clone();
        chat.messages = opening.chain(recent).cloned().collect();
        chat
    }

    pub fn reset(&mut self) {
        self.entries.retain(|entry| entry.message.is_system());
        self.forgotten = 0;
        self.waiting.clear();
    }

    pub fn set_system(&mut self, text: &str) {
        self.entries.retain(|entry| !entry.message.is_system());
        let source = Source::Json(json!({"role": "system", "content": text}));
        self.entries.insert(0, Entry { message: Message::system(text), source });
        self.forgotten = 0;
    }

    /// Whether an earlier message has media that the model of `tokenizer` will not be shown.
    pub fn has_media_unfit_for(&self, tokenizer: &Tokenizer) -> bool {
        let refuses = |kind| tokenizer.check_takes(kind).is_err();
        self.entries.iter().any(|Entry { message, source }| match source {
            Source::WithMedia(_, files) => files.iter().any(|file| refuses(file.media.kind())),
            _ if message.has_images() => refuses(MediaKind::Image),
            _ => message.has_media() && refuses(MediaKind::Video) && refuses(MediaKind::Audio),
        })
    }
}

impl Entry {
    pub fn question(text: &str, files: Vec<Attachment>) -> Self {
        let media = files.iter().map(|file| file.media.clone());
        let message = media.fold(Message::user(text), Message::with_media);
        let source = if files.is_empty() {
            Source::Json(json!({"role": "user", "content": text}))
        } else {
            Source::WithMedia(text.into(), files)
        };
        Self { message, source }
    }

    pub fn answer(completion: &Completion) -> Self {
        let (mut text, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
        for part in &completion.parts {
            match part {
                ReplyPart::Text(piece) => text += piece,
                ReplyPart::Reasoning(piece) => reasoning += piece,
                ReplyPart::ToolCall { name, arguments_json, .. } => {
                    let function = json!({"name": name, "arguments": arguments_json});
                    calls.push(json!({"type": "function", "function": function}));
                }
                _ => {}
            }
        }
        let mut json = json!({"role": "assistant", "content": text});
        if !reasoning.is_empty() {
            json["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            json["tool_calls"] = calls.into();
        }
        Self { message: completion.message(), source: Source::Json(json) }
    }

    pub fn loaded(message: Message, json: Box<RawValue>) -> Self {
        Self { message, source: Source::Loaded(json) }
    }
}

/// As a message of OpenAI's chat API.
impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.source {
            Source::Json(json) => json.serialize(serializer),
            Source::Loaded(json) => json.serialize(serializer),
            Source::WithMedia(text, files) => {
                let parts: Result<Vec<_>, _> = files.iter().map(Attachment::to_part).collect();
                let mut parts = parts.map_err(S::Error::custom)?;
                parts.push(json!({"type": "text", "text": text}));
                let mut json = json!({"role": "user"});
                json["content"] = parts.into();
                json.serialize(serializer)
            }
        }
    }
}
