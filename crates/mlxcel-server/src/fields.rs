//! A request's parameters. Each is taken once, and whatever is left over is refused.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use indexmap::IndexMap;
use mlxcel::GenerateOptions;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use crate::body;
use crate::error::{ApiError, Result};
use crate::log::LogLine;
use crate::state::Server;

/// Parameters that say who asks, and have no bearing on the answer.
const LABELS: [&str; 4] = ["user", "metadata", "safety_identifier", "prompt_cache_key"];
/// Each stop string is looked for after every token.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// As a tree, a JSON value takes about a hundred bytes, however short its text is.
const MAX_VALUES: usize = 250_000;
/// Parameters that are only ever read as lists of numbers or texts.
const FLAT: [&str; 3] = ["prompt", "stop_token_ids", "logit_bias"];

/// Each parameter stays a text until it is taken, and then becomes only the type that is asked for.
pub(crate) struct Fields {
    model: Option<String>,
    unread: IndexMap<String, Box<RawValue>>,
    body_share: OwnedSemaphorePermit,
    log_line: Option<Arc<LogLine>>,
}

/// What both kinds of completion take.
pub(crate) struct Common {
    pub options: GenerateOptions,
    pub samples: usize,
    pub stream: bool,
    pub include_usage: bool,
    pub body_share: OwnedSemaphorePermit,
    pub log_line: Option<Arc<LogLine>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl FromRequest<Arc<Server>> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let log_line = request.extensions().get().cloned();
        let (body, body_share) = body::receive(request.into_body(), server).await?;
        let bad = |complaint: &dyn Display| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body {complaint}"))
        };
        let text = mlxcel::tools::decode_text(&body);
        let text = text.ok_or_else(|| bad(&"is not a JSON object: it is not UTF-8"))?;
        drop(body);
        let too_many = || bad(&format_args!("has more than {MAX_VALUES} JSON values"));
        if count_values(&text, 1) > MAX_VALUES {
            return Err(too_many());
        }
        let mut unread: IndexMap<String, Box<RawValue>> = serde_json::from_str(&text)
            .map_err(|error| bad(&format_args!("is not a JSON object: {error}")))?;
        unread.retain(|name, value| value.get() != "null" && !LABELS.contains(&name.as_str()));
        // A server with one model takes any value, a text or not.
        let name = |json: &str| serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
        let model = unread.shift_remove("model").map(|value| name(value.get()));
        let trees = unread.iter().filter(|(name, _)| !FLAT.contains(&name.as_str()));
        if trees.map(|(_, value)| count_values(value.get(), usize::MAX)).sum::<usize>() > MAX_VALUES
        {
            return Err(too_many());
        }
        Ok(Self { model, unread, body_share, log_line })
    }
}

/// About how many values `json` has within `max_depth` brackets, without building any.
pub(crate) fn count_values(json: &str, max_depth: usize) -> usize {
    let mut count = 0;
    let mut depth = 0_usize;
    let mut is_in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            _ if is_in_string => {}
            b'[' | b'{' | b',' => {
                depth += usize::from(byte != b',');
                count += usize::from(depth <= max_depth);
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    count
}

impl Fields {
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let parse = |value: Box<RawValue>| {
            serde_json::from_str(value.get()).map_err(|error| {
                // The position is within the parameter, and would mislead.
                let place = format!(" at line {} column {}", error.line(), error.column());
                ApiError::invalid(name, format!("is wrong: {error}").trim_end_matches(&place))
            })
        };
        self.unread.shift_remove(name).map(parse).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| ApiError::invalid(name, "is missing"))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    /// Accepts a parameter only with one of the values that ask for nothing.
    pub fn only(&mut self, name: &str, harmless: &[Value]) -> Result<()> {
        match self.take::<Value>(name)? {
            Some(value) if !harmless.contains(&value) => {
                Err(ApiError::invalid(name, format!("is {value}, which is not supported")))
            }
            _ => Ok(()),
        }
    }

    fn number(&mut self, name: &str, range: RangeInclusive<f32>, default: f32) -> Result<f32> {
        self.take(name)?.map_or(Ok(default), |value| in_range(name, value, range))
    }

    /// Takes the common parameters, and refuses any that are left.
    pub fn finish(mut self, mut options: GenerateOptions) -> Result<Common> {
        options.max_tokens = self.take("max_tokens")?.or(options.max_tokens);
        options.stop = match self.take("stop")? {
            Some(Value::String(one)) => vec![one],
            Some(many) => serde_json::from_value(many)
                .map_err(|_| ApiError::invalid("stop", "must be a string or a list of strings"))?,
            None => Vec::new(),
        };
        if options.stop.len() > MAX_STOPS
            || options.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES)
        {
            return Err(ApiError::invalid(
                "stop",
                format!("can have at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes"),
            ));
        }
        options.stop_tokens = self.take("stop_token_ids")?.unwrap_or_default();
        options.ignore_eos = self.flag("ignore_eos")?;
        if let Some(format) = self.take::<Value>("response_format")? {
            let schema = match format["type"].as_str() {
                Some("text") => None,
                Some("json_object") => Some(json!({"type": "object"})),
                Some("json_schema") if !format["json_schema"]["schema"].is_null() => {
                    Some(format["json_schema"]["schema"].clone())
                }
                _ => {
                    return Err(ApiError::invalid(
                        "response_format",
                        "must be of type text, json_object, or json_schema with a `json_schema.schema`",
                    ));
                }
            };
            if schema.is_some() && options.json_schema.is_some() {
                return Err(ApiError::invalid(
                    "response_format",
                    "cannot be combined with a `tool_choice` that forces a call",
                ));
            }
            options.json_schema = schema.or(options.json_schema);
        }

        let sampling = &mut options.sampling;
        sampling.temperature = self.number("temperature", 0.0..=2.0, sampling.temperature)?;
        sampling.top_p = self.number("top_p", 0.0..=1.0, sampling.top_p)?;
        sampling.min_p = self.number("min_p", 0.0..=1.0, sampling.min_p)?;
        sampling.top_k = self.take("top_k")?.unwrap_or(sampling.top_k);
        sampling.presence_penalty = self.number("presence_penalty", -2.0..=2.0, 0.0)?;
        sampling.frequency_penalty = self.number("frequency_penalty", -2.0..=2.0, 0.0)?;
        sampling.repetition_penalty =
            self.take("repetition_penalty")?.unwrap_or(sampling.repetition_penalty);
        // A negative seed stands for its bits.
        sampling.seed = self.take::<i128>("seed")?.map(|seed| seed as u64);
        for (id, bias) in self.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default() {
            sampling.logit_bias.push((id, in_range("logit_bias", bias, -100.0..=100.0)?));
        }

        let samples = self.take("n")?.unwrap_or(1);
        let stream = self.flag("stream")?;
        let stream_options: Option<StreamOptions> = self.take("stream_options")?;
        if stream_options.is_some() && !stream {
            return Err(ApiError::invalid("stream_options", "needs `stream`"));
        }
        match self.unread.keys().next() {
            Some(unknown) => Err(ApiError::invalid(unknown, "is not a supported parameter")),
            None => Ok(Common {
                options,
                samples,
                stream,
                include_usage: stream_options.unwrap_or_default().include_usage == Some(true),
                body_share: self.body_share,
                log_line: self.log_line,
            }),
        }
    }
}

fn in_range(name: &str, value: f32, range: RangeInclusive<f32>) -> Result<f32> {
    let complaint = || format!("is {value}, but must be from {} to {}", range.start(), range.end());
    if range.contains(&value) { Ok(value) } else { Err(ApiError::invalid(name, complaint())) }
}
