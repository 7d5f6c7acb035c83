//! A request's parameters. Each is taken once, and whatever is left over is refused.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use mlxcel::GenerateOptions;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, Result};
use crate::state::Server;

/// Parameters that say who asks, and have no bearing on the answer.
const LABELS: [&str; 5] = ["model", "user", "metadata", "safety_identifier", "prompt_cache_key"];
/// Each stop string is looked for after every token.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub(crate) struct Fields(Map<String, Value>);

/// What both kinds of completion take.
pub(crate) struct Common {
    pub options: GenerateOptions,
    pub samples: usize,
    pub stream: bool,
    pub include_usage: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl FromRequest<Arc<Server>> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self> {
        let body =
            Bytes::from_request(request, server).await.map_err(|rejection| {
                match rejection.status() {
                    status @ StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(
                        status,
                        format!(
                            "the request is larger than {} bytes",
                            server.settings.max_request_bytes
                        ),
                    ),
                    status => ApiError::new(status, rejection.body_text()),
                }
            })?;
        let bad = |complaint| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                format!("the body is not a JSON object: {complaint}"),
            )
        };
        let text =
            mlxcel::tools::decode_text(&body).ok_or_else(|| bad("it is not UTF-8".into()))?;
        let mut fields: Map<String, Value> =
            serde_json::from_str(&text).map_err(|error| bad(error.to_string()))?;
        fields.retain(|name, value| !value.is_null() && !LABELS.contains(&name.as_str()));
        Ok(Self(fields))
    }
}

impl Fields {
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let parse = |value| {
            serde_json::from_value(value)
                .map_err(|error| ApiError::invalid(name, format!("is wrong: {error}")))
        };
        self.0.shift_remove(name).map(parse).transpose()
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
        in_range(name, self.take(name)?.unwrap_or(default), range)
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
        // The server's choice to speculate changes no answer, and cannot apply under a schema.
        if options.json_schema.is_some() {
            options.prompt_lookup = false;
            options.num_draft_tokens = None;
        }

        let sampling = &mut options.sampling;
        sampling.temperature = self.number("temperature", 0.0..=2.0, 1.0)?;
        sampling.top_p = self.number("top_p", 0.0..=1.0, 1.0)?;
        sampling.min_p = self.number("min_p", 0.0..=1.0, 0.0)?;
        sampling.top_k = self.take("top_k")?.unwrap_or(0);
        sampling.presence_penalty = self.number("presence_penalty", -2.0..=2.0, 0.0)?;
        sampling.frequency_penalty = self.number("frequency_penalty", -2.0..=2.0, 0.0)?;
        sampling.repetition_penalty = self.take("repetition_penalty")?.unwrap_or(1.0);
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
        match self.0.keys().next() {
            Some(unknown) => Err(ApiError::invalid(unknown, "is not a supported parameter")),
            None => Ok(Common {
                options,
                samples,
                stream,
                include_usage: stream_options.unwrap_or_default().include_usage == Some(true),
            }),
        }
    }
}

fn in_range(name: &str, value: f32, range: RangeInclusive<f32>) -> Result<f32> {
    let complaint = || format!("is {value}, but must be from {} to {}", range.start(), range.end());
    if range.contains(&value) { Ok(value) } else { Err(ApiError::invalid(name, complaint())) }
}
