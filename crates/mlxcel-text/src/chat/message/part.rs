//! The parts of a message: texts and images.

use std::sync::{Arc, Mutex, PoisonError};

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use mlxcel_base::{Error, Result};
use mlxcel_image::Image;
use serde_json::{Map, Value};

/// Images with more pixels are decoded one at a time, since decoding takes up to 11 bytes a pixel.
/// A phone's usual photo has fewer.
const LARGE_IMAGE_PIXELS: u64 = 16_000_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    /// `fields` has every field of the part's JSON, with a null in the place of `text`.
    Text {
        text: String,
        fields: Map<String, Value>,
    },
    Image(ImagePart),
    /// Earlier reasoning, for a template that expects it as a part.
    Thinking(String),
    /// A note that the model has this tool from here on, or no longer has it.
    ToolReference {
        name: String,
        is_removed: bool,
    },
    /// A kind of part that no supported model takes, such as audio.
    Unreadable {
        kind: String,
        /// What to call the part in a note to the model, such as "A PDF document".
        description: String,
    },
    Malformed,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ImagePart {
    /// An image part that waits for [`Message::with_image`](super::Message::with_image).
    Awaited,
    Attached(Image),
    /// An image in a URL, which stays encoded until it is tiled.
    Url {
        url: Arc<str>,
        is_low_detail: bool,
    },
    /// An image that has been tiled, with its index among the chat's tiled images.
    Tiled(usize),
}

impl Part {
    pub fn text(text: String) -> Self {
        Self::Text { text, fields: Map::from_iter([("type".into(), "text".into())]) }
    }

    pub fn read(part: Value) -> Self {
        let kind = part["type"].as_str().map(String::from);
        match (kind.as_deref(), part) {
            (_, Value::String(text)) => Self::text(text),
            (Some("image" | "image_url" | "input_image"), part) => {
                Self::Image(ImagePart::read(&part))
            }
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
            && let Ok(Ok(text)) = decode_data_url(url).map(String::from_utf8)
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

    pub fn image(&self) -> Option<&ImagePart> {
        match self {
            Self::Image(image) => Some(image),
            _ => None,
        }
    }
}

impl ImagePart {
    fn read(part: &Value) -> Self {
        let described = &part["image_url"];
        let is_low_detail = described["detail"] == "low" || part["detail"] == "low";
        // Anthropic's API has the image in `source`.
        let source = &part["source"];
        if let Some(data) = source["data"].as_str() {
            return Self::Url { url: format!("data:image;base64,{data}").into(), is_low_detail };
        }
        let places = [
            &described["url"],
            described,
            &part["url"],
            &part["image"],
            &part["path"],
            &source["url"],
        ];
        match places.into_iter().find_map(Value::as_str) {
            Some(url) => Self::Url { url: url.into(), is_low_detail },
            None => Self::Awaited,
        }
    }

    /// The image's index among the chat's tiled images, or `None` until it is tiled.
    pub fn place(&self) -> Option<usize> {
        if let Self::Tiled(place) = self { Some(*place) } else { None }
    }

    /// Whether the client asked for `"detail": "low"`, which allows one tile.
    pub fn is_low_detail(&self) -> bool {
        matches!(self, Self::Url { is_low_detail: true, .. })
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self, Self::Awaited)
    }

    /// Decodes the image and hands it to `take`. The whole process holds only one large decoded
    /// image at a time.
    pub fn with_pixels<T>(
        &self,
        is_abandoned: &dyn Fn() -> bool,
        take: impl FnOnce(Image) -> Result<T>,
    ) -> Result<T> {
        static LARGE: Mutex<()> = Mutex::new(());
        let url = match self {
            Self::Awaited | Self::Tiled(_) => {
                return Err(Error::input("a message has an image part, but no image for it"));
            }
            Self::Attached(image) => return take(image.clone()),
            Self::Url { url, .. } => url,
        };
        let bytes = decode_data_url(url)?;
        let is_large =
            mlxcel_image::count_pixels(&bytes).is_none_or(|count| count > LARGE_IMAGE_PIXELS);
        let _turn = is_large.then(|| LARGE.lock().unwrap_or_else(PoisonError::into_inner));
        if is_abandoned() {
            return Err(Error::input("the request was given up"));
        }
        take(Image::from_bytes(&bytes)?)
    }
}

fn decode_data_url(url: &str) -> Result<Vec<u8>> {
    const BASE64: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
    );
    let (_, data) = url
        .strip_prefix("data:")
        .and_then(|rest| rest.split_once(";base64,"))
        .ok_or_else(|| {
            Error::input(
                "an image in a message must be a data URL, such as data:image/png;base64,…; \
            addresses and file names are not read",
            )
        })?;
    let data: Vec<u8> = data.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    (BASE64.decode(data))
        .map_err(|error| Error::input(format!("an image's data URL is not base64: {error}")))
}
