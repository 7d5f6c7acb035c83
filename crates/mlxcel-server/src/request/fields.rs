//! A request's parameters. Each is taken once, and whatever is left over is refused.

use std::fmt::Display;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::OwnedSemaphorePermit;

use super::body;
use crate::error::{ApiError, Result};
use crate::log::LogLine;
use crate::state::Server;

/// Parameters that say who asks, or how a provider should bill, rank, cache or keep a request.
const HINTS: [&str; 15] = [
    "cache_control",
    "cache_prompt",
    "client_metadata",
    "keep_alive",
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
];

/// As a tree, a JSON value takes about a hundred bytes, however short its text is.
const MAX_VALUES: usize = 250_000;
/// Parameters that are only ever read as lists of numbers or texts.
const FLAT: [&str; 5] = ["prompt", "token_ids", "tokens", "stop_token_ids", "logit_bias"];

/// Each parameter stays a text until it is taken, and then becomes only the type that is asked for.
pub(crate) struct Fields {
    model: Option<String>,
    unread: IndexMap<String, Box<RawValue>>,
    body_share: OwnedSemaphorePermit,
    log_line: Option<Arc<LogLine>>,
}

/// What a request holds on to once its parameters are read.
pub(crate) struct Receipt {
    pub body_share: OwnedSemaphorePermit,
    pub log_line: Option<Arc<LogLine>>,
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
        unread.retain(|name, value| is_meant(name, value));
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

fn is_meant(name: &str, value: &RawValue) -> bool {
    value.get() != "null" && !HINTS.contains(&name)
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

    pub fn has(&self, name: &str) -> bool {
        self.unread.contains_key(name)
    }

    /// Whether a parameter, which stays unread, is this very `json`.
    pub fn is(&self, name: &str, json: &str) -> bool {
        self.unread.get(name).is_some_and(|value| value.get() == json)
    }

    /// Makes the members of the object `name` parameters themselves.
    pub fn unwrap(&mut self, name: &str) -> Result<()> {
        let members: IndexMap<String, Box<RawValue>> = self.take(name)?.unwrap_or_default();
        self.unread.extend(members.into_iter().filter(|(name, value)| is_meant(name, value)));
        Ok(())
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

    /// Accepts parameters that have no bearing on the answer.
    pub fn pass_over(&mut self, names: &[&str]) {
        self.unread.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Refuses any parameter that is left.
    pub fn finish(self) -> Result<Receipt> {
        match self.unread.keys().next() {
            Some(unknown) => Err(ApiError::invalid(unknown, "is not a supported parameter")),
            None => Ok(Receipt { body_share: self.body_share, log_line: self.log_line }),
        }
    }
}
