//! A transcript in each of OpenAI's formats.

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use mlxcel::{Segment, SubtitleFormat, Subtitles, Transcript, Word};
use mlxcel_text::speech::language_name;
use serde::Serialize;

use crate::error::{ApiError, Result};
use crate::request::Query;

const GRANULARITIES: &str = "timestamp_granularities";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Json,
    Text,
    Subtitles(SubtitleFormat),
    Verbose {
        has_words: bool,
    },
    /// Server-sent events.
    Stream,
}

#[derive(Serialize)]
struct Reply {
    text: String,
    usage: Usage,
    #[serde(flatten)]
    details: Option<Details>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "duration")]
struct Usage {
    seconds: u64,
}

#[derive(Serialize)]
struct Details {
    task: &'static str,
    language: String,
    duration: f64,
    segments: Vec<Numbered>,
    #[serde(skip_serializing_if = "Option::is_none")]
    words: Option<Vec<Word>>,
}

#[derive(Serialize)]
struct Numbered {
    id: usize,
    #[serde(flatten)]
    segment: Segment,
}

impl Format {
    /// Takes `response_format`, `timestamp_granularities` and `stream`.
    pub fn take(fields: &mut Query) -> Result<Self> {
        let granularities = fields.take_all(GRANULARITIES);
        if granularities.iter().any(|unit| unit != "word" && unit != "segment") {
            return Err(ApiError::invalid(GRANULARITIES, "takes only `word` and `segment`"));
        }
        let has_words = granularities.iter().any(|unit| unit == "word");
        let format = match fields.take("response_format").as_deref() {
            None | Some("json" | "") => Self::Json,
            Some("text") => Self::Text,
            Some("srt") => Self::Subtitles(SubtitleFormat::Srt),
            Some("vtt") => Self::Subtitles(SubtitleFormat::Vtt),
            Some("verbose_json") => Self::Verbose { has_words },
            Some(_) => {
                let complaint =
                    "must be json, text, srt, vtt or verbose_json; Whisper tells no speakers apart";
                return Err(ApiError::invalid("response_format", complaint));
            }
        };
        match (format, fields.flag("stream")?) {
            (Self::Json | Self::Text | Self::Subtitles(_), _) if has_words => {
                Err(ApiError::invalid(GRANULARITIES, "needs the `response_format` verbose_json"))
            }
            (_, false) => Ok(format),
            (Self::Json | Self::Text, true) => Ok(Self::Stream),
            (_, true) => {
                Err(ApiError::invalid("stream", "needs the `response_format` json or text"))
            }
        }
    }

    pub fn reply(self, transcript: Transcript, is_translation: bool) -> Response {
        let text = |kind, text: String| ([(header::CONTENT_TYPE, kind)], text).into_response();
        let (plain, vtt) = ("text/plain; charset=utf-8", "text/vtt; charset=utf-8");
        let has_words = match self {
            Self::Text => return text(plain, transcript.text + "\n"),
            Self::Subtitles(format) => {
                let kind = if format == SubtitleFormat::Vtt { vtt } else { plain };
                return text(kind, Subtitles::of(&transcript, format));
            }
            Self::Verbose { has_words } => Some(has_words),
            Self::Json | Self::Stream => None,
        };
        let Transcript { text, language, duration, mut segments, .. } = transcript;
        let words =
            segments.iter_mut().flat_map(|segment| segment.words.take()).flatten().collect();
        // At OpenAI, a translation's language is that of its text.
        let language = if is_translation { "en" } else { language.as_deref().unwrap_or("unknown") };
        let details = has_words.map(|has_words| Details {
            task: if is_translation { "translate" } else { "transcribe" },
            language: language_name(language).into(),
            duration,
            segments: (0..).zip(segments).map(|(id, segment)| Numbered { id, segment }).collect(),
            words: has_words.then_some(words),
        });
        Json(Reply { text, usage: Usage { seconds: duration.ceil() as u64 }, details })
            .into_response()
    }
}
