//! A part of a message that is an image, a video or a recording.

use std::sync::{Arc, Mutex, PoisonError};

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use mlxcel_base::{Error, Result};
use mlxcel_media::{Limits, Media, MediaKind};
use serde_json::Value;

/// Images with more pixels are decoded one at a time, since decoding takes up to 11 bytes a pixel.
/// A phone's usual photo has fewer.
const LARGE_IMAGE_PIXELS: u64 = 16_000_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MediaPart {
    pub kind: MediaKind,
    /// The part's `type` as the client spelt it, such as `input_audio`.
    pub type_name: String,
    pub source: MediaSource,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum MediaSource {
    /// The part waits for [`Message::with_media`](super::Message::with_media).
    Awaited,
    Attached(Media),
    /// A URL, which stays encoded until it is expanded.
    Url {
        url: Arc<str>,
        is_low_detail: bool,
    },
    /// The part has been expanded, and this is its index among the chat's expansions.
    Expanded(usize),
}

impl MediaPart {
    pub fn awaited(kind: MediaKind) -> Self {
        Self { kind, type_name: kind.name().into(), source: MediaSource::Awaited }
    }

    pub fn attached(media: Media) -> Self {
        let awaited = Self::awaited(media.kind());
        Self { source: MediaSource::Attached(media), ..awaited }
    }

    /// Reads a part whose type is like `image`, `image_url` or `input_image`, for any kind.
    pub fn read(part: &Value) -> Option<Self> {
        let type_name = part["type"].as_str()?;
        let name = type_name.strip_prefix("input_").or(type_name.strip_suffix("_url"));
        let name = name.unwrap_or(type_name);
        let kind = MediaKind::ALL.into_iter().find(|kind| kind.name() == name)?;
        let described = &part[format!("{name}_url")];
        let is_low_detail = described["detail"] == "low" || part["detail"] == "low";
        // Anthropic's API has bare base64 in `source`, and OpenAI's in `input_audio`.
        let source = &part["source"];
        let data = source["data"].as_str().or(part[type_name]["data"].as_str());
        let places = [
            &described["url"],
            described,
            &part["url"],
            &part[name],
            &part["path"],
            &source["url"],
        ];
        let url = match data {
            // Base64 has no colon, so this is a URL, as some clients send.
            Some(url) if url.contains(':') => Some(url.into()),
            Some(data) => Some(format!("data:{name};base64,{data}").into()),
            None => places.into_iter().find_map(Value::as_str).map(Arc::from),
        };
        let source =
            url.map_or(MediaSource::Awaited, |url| MediaSource::Url { url, is_low_detail });
        Some(Self { kind, type_name: type_name.into(), source })
    }

    /// The part's index among the chat's expansions, or `None` until it is expanded.
    pub fn place(&self) -> Option<usize> {
        if let MediaSource::Expanded(place) = self.source { Some(place) } else { None }
    }

    /// Whether the client asked for `"detail": "low"`, which allows one tile.
    pub fn is_low_detail(&self) -> bool {
        matches!(self.source, MediaSource::Url { is_low_detail: true, .. })
    }

    pub fn awaits(&self, kind: MediaKind) -> bool {
        self.kind == kind && self.source == MediaSource::Awaited
    }

    /// Opens the part's content and hands it to `take`. The whole process holds only one large decoded
    /// image at a time.
    pub fn with_content<T>(
        &self,
        limits: Limits,
        take: impl FnOnce(&Media) -> Result<T>,
    ) -> Result<T> {
        static LARGE: Mutex<()> = Mutex::new(());
        let kind = self.kind;
        let url = match &self.source {
            MediaSource::Awaited | MediaSource::Expanded(_) => {
                return Err(Error::input(format!(
                    "a message has a part of type `{}`, but no {} for it",
                    self.type_name,
                    kind.noun()
                )));
            }
            MediaSource::Attached(media) => return take(media),
            MediaSource::Url { url, .. } => url,
        };
        let Some(data) = data_of(url) else {
            let example = match kind {
                MediaKind::Image => "image/png",
                MediaKind::Video => "video/mp4",
                MediaKind::Audio => "audio/wav",
            };
            return Err(Error::input(format!(
                "{} in a message must be a data URL, such as data:{example};base64,…; addresses and \
                 file names are not read",
                kind.one()
            )));
        };
        let bytes = decode_base64(data).map_err(|error| {
            Error::input(format!("{}'s data URL is not base64: {error}", kind.one()))
        })?;
        let is_large = kind == MediaKind::Image
            && mlxcel_image::count_pixels(&bytes).is_none_or(|count| count > LARGE_IMAGE_PIXELS);
        let _turn = is_large.then(|| LARGE.lock().unwrap_or_else(PoisonError::into_inner));
        limits.check_wanted()?;
        take(&Media::from_bytes(kind, bytes)?)
    }
}

/// The base64 of a data URL.
pub(super) fn data_of(url: &str) -> Option<&str> {
    Some(url.strip_prefix("data:")?.split_once(";base64,")?.1)
}

pub(super) fn decode_base64(data: &str) -> Result<Vec<u8>, base64::DecodeError> {
    const BASE64: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
    );

    let data: Vec<u8> = data.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    BASE64.decode(data)
}
