//! The parts of a message: texts and media.

use mlxcel_media::MediaKind;
use serde_json::{Map, Value};

use super::media::{MediaPart, data_of, decode_base64};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    /// `fields` has every field of the part's JSON, with a null in the place of `text`.
    Text {
        text: String,
        fields: Map<String, Value>,
    },
    Media(MediaPart),
    /// Earlier reasoning, for a template that expects it as a part.
    Thinking(String),
    /// A note that the model has this tool from here on, or no longer has it.
    ToolReference {
        name: String,
        is_removed: bool,
    },
    /// A kind of part that no supported model takes, such as a PDF.
    Unreadable {
        kind: String,
        /// What to call the part in a note to the model, such as "A PDF document".
        description: String,
    },
    Malformed,
}

impl Part {
    /// A part that waits for its image, video or recording.
    pub fn awaited(kind: MediaKind) -> Self {
        Self::Media(MediaPart::awaited(kind))
    }

    pub fn text(text: String) -> Self {
        Self::Text { text, fields: Map::from_iter([("type".into(), "text".into())]) }
    }

    pub fn read(part: Value) -> Self {
        if let Some(media) = MediaPart::read(&part) {
            return Self::Media(media);
        }
        let kind = part["type"].as_str().map(String::from);
        match (kind.as_deref(), part) {
            (_, Value::String(text)) => Self::text(text),
            (Some("text"), Value::Object(mut fields)) => {
                match fields.get_mut("text").map(Value::take) {
                    Some(Value::String(text)) => Self::Text { text, fields },
                    _ => Self::Malformed,
                }
            }
            (Some("input_text" | "output_text" | "refusal"), part) => {
                let text = part["text"].as_str().or(part["refusal"].as_str());
                text.map_or(Self::Malformed, |text| Self::text(text.into()))
            }
            (Some(kind @ ("tool_reference" | "tool_removal")), part) => match part["tool_name"]
                .as_str()
            {
                Some(name) => {
                    Self::ToolReference { name: name.into(), is_removed: kind == "tool_removal" }
                }
                None => Self::Malformed,
            },
            (Some(kind @ ("document" | "file" | "input_file")), part) => {
                Self::read_file(kind, part.get("file").or(part.get("source")).unwrap_or(&part))
            }
            (Some(kind), _) => Self::Unreadable {
                kind: kind.into(),
                description: format!("A part of type `{kind}`"),
            },
            (None, _) => Self::Malformed,
        }
    }

    /// A file of plain text or JSON becomes a text part. Any other file is unreadable.
    fn read_file(kind: &str, file: &Value) -> Self {
        let url = file["file_data"].as_str().unwrap_or_default();
        let name = file["filename"].as_str();
        if (url.starts_with("data:text/") || url.starts_with("data:application/json"))
            && let Some(Ok(bytes)) = data_of(url).map(decode_base64)
            && let Ok(text) = String::from_utf8(bytes)
        {
            return Self::text(name.map(|name| format!("{name}\n\n")).unwrap_or_default() + &text);
        }
        let is_pdf =
            url.starts_with("data:application/pdf") || file["media_type"] == "application/pdf";
        let noun = if is_pdf { "A PDF document" } else { "A document" };
        let description = name.map_or(noun.into(), |name| format!("{noun}, {name},"));
        Self::Unreadable { kind: kind.into(), description }
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text { text, .. } => Some(text),
            _ => None,
        }
    }

    pub fn media(&self) -> Option<&MediaPart> {
        match self {
            Self::Media(media) => Some(media),
            _ => None,
        }
    }
}
