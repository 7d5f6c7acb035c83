//! The parameters that say how to generate. Every route takes them under the same names.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use mlxcel::{GenerateOptions, Sampling};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::error::{ApiError, Result};

/// Each stop string is looked for after every token.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub(crate) struct Generation {
    pub options: GenerateOptions,
    pub samples: usize,
    pub stream: bool,
    pub include_usage: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    /// Padding against eavesdroppers, which changes no answer.
    #[serde(rename = "include_obfuscation")]
    _padding: Option<IgnoredAny>,
}

/// vLLM's `structured_outputs`, which has one of these.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Structure {
    Regex(String),
    Choice(Vec<String>),
    /// A schema, or its text.
    Json(Value),
    JsonObject(bool),
}

impl Generation {
    pub fn take(fields: &mut Fields, mut options: GenerateOptions, samples: usize) -> Result<Self> {
        take_limit(fields, "max_tokens", &mut options)?;
        options.min_tokens = fields.take("min_tokens")?.unwrap_or(0);
        for name in ["stop", "stop_sequences"] {
            options.stop.extend(take_stops(fields, name)?);
        }
        options.stop_tokens = fields.take("stop_token_ids")?.unwrap_or_default();
        options.ignore_eos = fields.flag("ignore_eos")?;
        options.cache_salt = fields.take("cache_salt")?;
        options.include_stop = fields.flag("include_stop_str_in_output")?;
        // Whoever asks vLLM for the stop string does not expect the end token with it.
        options.skip_special_tokens =
            fields.take("skip_special_tokens")?.unwrap_or(options.include_stop);
        take_sampling(fields, &mut options.sampling)?;
        take_structure(fields, &mut options)?;

        let stream = fields.flag("stream")?;
        let stream_options: Option<StreamOptions> = fields.take("stream_options")?;
        let include_usage = stream_options.unwrap_or_default().include_usage;
        if include_usage.is_some() && !stream {
            return Err(ApiError::invalid("stream_options", "needs `stream`"));
        }
        Ok(Self { options, samples, stream, include_usage: include_usage == Some(true) })
    }
}

/// Takes a limit on the answer's tokens, which replaces any before it.
pub(crate) fn take_limit(
    fields: &mut Fields,
    name: &str,
    options: &mut GenerateOptions,
) -> Result<()> {
    if let Some(limit) = take_count(fields, name)? {
        options.max_tokens = limit;
    }
    Ok(())
}

/// A count, or -1 for none.
fn take_count(fields: &mut Fields, name: &str) -> Result<Option<Option<usize>>> {
    let read = |count: i128| match usize::try_from(count) {
        Ok(count) => Ok(Some(count)),
        Err(_) if count == -1 => Ok(None),
        Err(_) => Err(ApiError::invalid(
            name,
            format!("is {count}, but must be a count, or -1 for no limit"),
        )),
    };
    fields.take(name)?.map(read).transpose()
}

fn take_stops(fields: &mut Fields, name: &str) -> Result<Vec<String>> {
    let stops: Vec<String> = match fields.take(name)? {
        Some(Value::String(one)) => vec![one],
        Some(many) => serde_json::from_value(many)
            .map_err(|_| ApiError::invalid(name, "must be a string or a list of strings"))?,
        None => Vec::new(),
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let complaint = format!("can have at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid(name, complaint));
    }
    Ok(stops)
}

fn take_structure(fields: &mut Fields, options: &mut GenerateOptions) -> Result<()> {
    const NAME: &str = "structured_outputs";
    let mut stated: Map<String, Value> = fields.take(NAME)?.unwrap_or_default();
    stated.retain(|_, value| !value.is_null() && *value != false);
    if stated.is_empty() {
        return Ok(());
    }
    if options.json_schema.is_some() {
        return Err(ApiError::invalid(NAME, "cannot be combined with a JSON format"));
    }
    let wrong = |error| ApiError::invalid(NAME, format!("is wrong: {error}"));
    match serde_json::from_value(stated.into()).map_err(wrong)? {
        Structure::Regex(pattern) => options.regex = Some(pattern),
        Structure::Choice(texts) if texts.is_empty() => {
            return Err(ApiError::invalid(NAME, "has no choices"));
        }
        Structure::Choice(texts) => {
            options.regex =
                Some(Vec::from_iter(texts.iter().map(|text| regex_syntax::escape(text))).join("|"));
        }
        Structure::Json(Value::String(text)) => {
            options.json_schema = Some(serde_json::from_str(&text).map_err(wrong)?)
        }
        Structure::Json(schema) => options.json_schema = Some(schema),
        Structure::JsonObject(is_on) => {
            options.json_schema = is_on.then(|| json!({"type": "object"}))
        }
    }
    Ok(())
}

fn take_sampling(fields: &mut Fields, sampling: &mut Sampling) -> Result<()> {
    for (name, range, setting) in [
        ("temperature", 0.0..=2.0, &mut sampling.temperature),
        ("top_p", 0.0..=1.0, &mut sampling.top_p),
        ("min_p", 0.0..=1.0, &mut sampling.min_p),
        ("presence_penalty", -2.0..=2.0, &mut sampling.presence_penalty),
        ("frequency_penalty", -2.0..=2.0, &mut sampling.frequency_penalty),
    ] {
        if let Some(value) = fields.take(name)? {
            *setting = in_range(name, value, range)?;
        }
    }
    if let Some(limit) = take_count(fields, "top_k")? {
        sampling.top_k = limit.unwrap_or(0);
    }
    // llama.cpp's name, and vLLM's.
    for name in ["repeat_penalty", "repetition_penalty"] {
        sampling.repetition_penalty = fields.take(name)?.unwrap_or(sampling.repetition_penalty);
    }
    // To vLLM and llama.cpp, -1 is no seed. Any other negative one stands for its bits.
    sampling.seed = fields.take::<i128>("seed")?.filter(|&seed| seed != -1).map(|seed| seed as u64);
    for (id, bias) in fields.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default() {
        sampling.logit_bias.push((id, in_range("logit_bias", bias, -100.0..=100.0)?));
    }
    Ok(())
}

fn in_range(name: &str, value: f32, range: RangeInclusive<f32>) -> Result<f32> {
    let complaint = || format!("is {value}, but must be from {} to {}", range.start(), range.end());
    if range.contains(&value) { Ok(value) } else { Err(ApiError::invalid(name, complaint())) }
}

/// `format` is the parameter `name`. Chat completions keep its schema one level further down.
pub(crate) fn set_format(
    options: &mut GenerateOptions,
    name: &str,
    format: Option<Value>,
) -> Result<()> {
    let Some(format) = format.filter(|format| !format.is_null()) else {
        return Ok(());
    };
    let described = format.get("json_schema").unwrap_or(&format);
    let schema = described.get("schema").filter(|schema| !schema.is_null());
    options.best_effort_schema = described["strict"] != true;
    options.json_schema = match (format["type"].as_str(), schema) {
        (Some("text"), _) => None,
        (Some("json_object" | "json_schema"), Some(schema)) => Some(schema.clone()),
        (Some("json_object" | "json_schema"), None) => Some(json!({"type": "object"})),
        _ => {
            return Err(ApiError::invalid(
                name,
                "must be of type text, json_object or json_schema",
            ));
        }
    };
    Ok(())
}
