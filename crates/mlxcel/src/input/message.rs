//! One turn of a conversation, with its images.

use std::num::NonZeroUsize;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use mlxcel_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::Image;

/// One turn of a conversation.
///
/// As JSON it is an object with a `role`, and the template sees all its fields. Its `content` is a
/// string or a list of parts, in which an image is a data URL as in OpenAI's API. Nothing that a
/// message names is ever fetched or opened.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "Map<String, Value>")]
pub struct Message {
    fields: Map<String, Value>,
    /// For the image parts that have no URL, in order.
    images: Vec<Image>,
}

/// How a template wants a message's content.
#[derive(Clone, Copy)]
pub(crate) enum Form<'a> {
    /// One string, for a model that reads only text.
    Text,
    /// One string, with this marker for each image.
    Marked(&'a str),
    /// A list of parts; if `always`, even in place of a string.
    Parts { always: bool },
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content.into())
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content.into())
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content.into())
    }

    /// Adds an image: for the first image part that has none, or else after the images that open
    /// the message and before its text.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        if self.lacks_image() {
            self.images.push(image);
            return self;
        }
        let mut parts = self.parts();
        let place = parts.iter().take_while(|part| is_image(part)).count();
        self.images.insert(parts[..place].iter().filter(|part| url(part).is_none()).count(), image);
        parts.insert(place, json!({"type": "image"}));
        self.fields.insert("content".into(), parts.into());
        self
    }

    /// Who speaks.
    pub fn role(&self) -> &str {
        self.fields["role"].as_str().unwrap_or_default()
    }

    /// Whether an image part still waits for [`Self::with_image`].
    #[doc(hidden)]
    pub fn lacks_image(&self) -> bool {
        self.image_parts().filter(|part| url(part).is_none()).count() > self.images.len()
    }

    fn new(role: &str, content: String) -> Self {
        Self {
            fields: Map::from_iter([
                ("role".into(), role.into()),
                ("content".into(), content.into()),
            ]),
            images: Vec::new(),
        }
    }

    fn parts(&self) -> Vec<Value> {
        match self.fields.get("content") {
            Some(Value::Array(parts)) => parts.clone(),
            Some(Value::String(text)) => vec![json!({"type": "text", "text": text})],
            _ => Vec::new(),
        }
    }

    fn image_parts(&self) -> impl Iterator<Item = &Value> {
        self.fields
            .get("content")
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .filter(|part| is_image(part))
    }

    pub(crate) fn image_count(&self) -> usize {
        self.image_parts().count()
    }

    /// Data URLs are decoded one at a time, as they are needed.
    pub(crate) fn images(&self) -> impl Iterator<Item = Result<Image>> {
        let mut attached = self.images.iter().cloned();
        self.image_parts().map(move |part| {
            let image = match url(part) {
                Some(url) => decode_data_url(url)?,
                None => attached.next().ok_or_else(|| {
                    Error::input("a message has an image part, but no image for it")
                })?,
            };
            Ok(if part["image_url"]["detail"] == "low" {
                image.with_max_tiles(NonZeroUsize::MIN)
            } else {
                image
            })
        })
    }

    /// The message as a template sees it.
    pub(crate) fn render(&self, form: Form) -> Result<Value> {
        let is_list = self.fields.get("content").is_some_and(Value::is_array);
        if !is_list && !matches!(form, Form::Parts { always: true }) {
            return Ok(self.fields.clone().into());
        }
        let part = |part: Value| match (part["type"].as_str(), part["text"].as_str(), form) {
            (Some("text"), Some(_), Form::Parts { .. }) => Ok(part),
            (Some("text"), Some(text), _) => Ok(text.into()),
            (Some("text") | None, ..) => Err(Error::input(
                r#"a part of a message must look like {"type": "text", "text": "…"}"#,
            )),
            (_, _, Form::Marked(marker)) if is_image(&part) => Ok(format!("{marker}\n").into()),
            (_, _, Form::Parts { .. }) if is_image(&part) => Ok(json!({"type": "image"})),
            (Some(kind), _, form) => {
                let readable = if matches!(form, Form::Text) { "text" } else { "text and images" };
                Err(Error::input(format!(
                    "a message has a part of type `{kind}`, but this model reads only {readable}"
                )))
            }
        };
        let parts = self.parts().into_iter().map(part).collect::<Result<Vec<Value>>>()?;
        let mut fields = self.fields.clone();
        let content = match form {
            Form::Parts { .. } => parts.into(),
            _ => parts.iter().filter_map(Value::as_str).collect::<String>().into(),
        };
        fields.insert("content".into(), content);
        Ok(fields.into())
    }
}

fn is_image(part: &Value) -> bool {
    part["type"] == "image" || part["type"] == "image_url"
}

fn url(part: &Value) -> Option<&str> {
    [&part["image_url"]["url"], &part["image_url"], &part["url"], &part["image"], &part["path"]]
        .into_iter()
        .find_map(Value::as_str)
}

fn decode_data_url(url: &str) -> Result<Image> {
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
    Image::from_bytes(
        &BASE64
            .decode(data)
            .map_err(|error| Error::input(format!("an image's data URL is not base64: {error}")))?,
    )
}

impl TryFrom<Map<String, Value>> for Message {
    type Error = Error;

    fn try_from(fields: Map<String, Value>) -> Result<Self> {
        if !fields.get("role").is_some_and(Value::is_string) {
            return Err(Error::input("a message needs a `role` that is a string"));
        }
        match fields.get("content") {
            Some(Value::String(_) | Value::Array(_)) => {}
            None | Some(Value::Null) if fields.contains_key("tool_calls") => {}
            _ => {
                return Err(Error::input(
                    "a message needs a `content` that is a string or a list of parts",
                ));
            }
        }
        Ok(Self { fields, images: Vec::new() })
    }
}
