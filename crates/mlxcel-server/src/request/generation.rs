//! The parameters that say how to generate. Every route and a batch's lines take them under the same
//! names, and what a request leaves out stays as the flags or the checkpoint set it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use mlxcel::GenerateOptions;
use mlxcel::serving::SamplingOverrides;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::fields::Fields;
use super::structured::take_structure;
use crate::error::{ApiError, Result};

/// Stop strings are limited, because each is looked for after every token.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// The limit on `cache_salt` and `request_id`, which are copied for each answer or each chunk.
const MAX_LABEL_BYTES: usize = 4096;

/// How to generate, and how to deliver the result.
pub struct GenerationParams {
    /// The defaults, with what the request states.
    pub options: GenerateOptions,
    /// The request's `n`.
    pub samples: usize,
    pub(crate) stream: bool,
    pub(crate) include_usage: bool,
    /// Whether each streamed chunk has the usage so far.
    pub(crate) has_running_usage: bool,
    /// The client's own name for the request.
    pub(crate) request_id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    /// An option of vLLM's, which load testers send.
    continuous_usage_stats: Option<bool>,
    /// Padding against eavesdroppers, which changes no answer.
    #[serde(rename = "include_obfuscation")]
    _padding: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false or a number of alternatives")]
enum Logprobs {
    Switch(bool),
    Alternatives(usize),
}

impl GenerationParams {
    pub(crate) fn take(
        fields: &mut Fields,
        mut options: GenerateOptions,
        samples: usize,
    ) -> Result<Self> {
        take_stopping(fields, &mut options)?;
        options.sampling = take_sampling(fields)?.resolve(options.sampling)?;
        take_structure(fields, &mut options)?;
        options.cache_salt = take_label(fields, "cache_salt")?;
        // To vLLM, -1 is as many as fit.
        options.truncate_prompt_tokens = take_count(fields, &["truncate_prompt_tokens"])?
            .map(|count| count.unwrap_or(usize::MAX));
        // vLLM's clients send these with their default values.
        fields.accept_only("truncation_side", &[json!("left")])?;
        fields.accept_only("use_beam_search", &[json!(false)])?;
        fields.accept_only("length_penalty", &[json!(1)])?;
        fields.accept_only("bad_words", &[json!([])])?;
        fields.ignore(&["spaces_between_special_tokens", "stream_interval"]);

        let request_id = take_label(fields, "request_id")?;
        let stream = fields.flag("stream")?;
        let StreamOptions { include_usage, continuous_usage_stats, .. } =
            fields.take("stream_options")?.unwrap_or_default();
        if include_usage.is_some() && !stream {
            return Err(ApiError::invalid("stream_options", "needs `stream`"));
        }
        let include_usage = include_usage == Some(true);
        let has_running_usage = include_usage && continuous_usage_stats == Some(true);
        Ok(Self { options, samples, stream, include_usage, has_running_usage, request_id })
    }
}

/// Takes the parameters that ask for log-probabilities.
pub(crate) fn take_logprobs(fields: &mut Fields, options: &mut GenerateOptions) -> Result<()> {
    let generated = fields.take("logprobs")?;
    if let Some(count) = fields.take("top_logprobs")? {
        options.top_logprobs = count;
        // OpenAI's API requires `logprobs` with `top_logprobs`. In a file it is implied.
        options.logprobs |= count > 0 && fields.is_lenient();
    }
    match generated {
        Some(Logprobs::Switch(is_on)) => options.logprobs = is_on,
        Some(Logprobs::Alternatives(count)) => {
            options.logprobs = true;
            options.top_logprobs = count;
        }
        None => {}
    }
    match fields.take("prompt_logprobs")? {
        Some(Logprobs::Switch(is_on)) => options.prompt_logprobs = is_on,
        Some(Logprobs::Alternatives(count)) => {
            options.prompt_logprobs = true;
            options.prompt_top_logprobs = Some(count);
        }
        None => {}
    }
    Ok(())
}

/// Takes a limit on the answer's tokens, which replaces any earlier limit.
pub(crate) fn take_limit(
    fields: &mut Fields,
    names: &[&'static str],
    options: &mut GenerateOptions,
) -> Result<()> {
    set(&mut options.max_tokens, take_count(fields, names)?);
    Ok(())
}

fn take_stopping(fields: &mut Fields, options: &mut GenerateOptions) -> Result<()> {
    take_limit(fields, &["max_tokens", "max_new_tokens"], options)?;
    set(&mut options.min_tokens, fields.take("min_tokens")?);
    let stops = [take_stops(fields, "stop")?, take_stops(fields, "stop_sequences")?];
    set(&mut options.stop, stops.into_iter().flatten().reduce(|one, other| [one, other].concat()));
    options.stop_tokens.extend(fields.take::<Vec<u32>>("stop_token_ids")?.unwrap_or_default());
    set(&mut options.ignore_eos, fields.take("ignore_eos")?);
    options.include_stop = fields.flag("include_stop_str_in_output")?;
    // Whoever asks vLLM for the stop string does not expect the end token with it.
    options.skip_special_tokens =
        fields.take("skip_special_tokens")?.unwrap_or(options.include_stop);
    Ok(())
}

/// Takes a count. `Some(None)` is -1, which means no limit.
pub(crate) fn take_count(
    fields: &mut Fields,
    names: &[&'static str],
) -> Result<Option<Option<usize>>> {
    let read = |count: i128| match usize::try_from(count) {
        Ok(count) => Ok(Some(count)),
        Err(_) if count == -1 => Ok(None),
        Err(_) => Err(ApiError::invalid(
            names[0],
            format!("is {count}, but must be a count, or -1 for no limit"),
        )),
    };
    fields.take_any(names)?.map(read).transpose()
}

fn take_label(fields: &mut Fields, name: &'static str) -> Result<Option<String>> {
    match fields.take::<String>(name)? {
        Some(label) if label.len() > MAX_LABEL_BYTES => {
            Err(ApiError::invalid(name, format!("is longer than {MAX_LABEL_BYTES} bytes")))
        }
        label => Ok(label),
    }
}

fn take_stops(fields: &mut Fields, name: &'static str) -> Result<Option<Vec<String>>> {
    let stops: Vec<String> = match fields.take(name)? {
        Some(Value::String(one)) => vec![one],
        Some(many) => serde_json::from_value(many)
            .map_err(|_| ApiError::invalid(name, "must be a string or a list of strings"))?,
        None => return Ok(None),
    };
    let is_large = stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES);
    if is_large && !fields.is_lenient() {
        let complaint = format!("can have at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid(name, complaint));
    }
    Ok(Some(stops))
}

fn take_sampling(fields: &mut Fields) -> Result<SamplingOverrides> {
    // The server keeps to OpenAI's ranges. A file may hold whatever the flags may.
    let is_lenient = fields.is_lenient();
    let check = |name: &str, value: f32, range: RangeInclusive<f32>| {
        if is_lenient || range.contains(&value) {
            return Ok(value);
        }
        let complaint =
            format!("is {value}, but must be from {} to {}", range.start(), range.end());
        Err(ApiError::invalid(name, complaint))
    };
    let take_within = |fields: &mut Fields, names: &[&'static str], range| {
        fields.take_any(names)?.map(|value| check(names[0], value, range)).transpose()
    };
    let check_biases = |biases: BTreeMap<u32, f32>| {
        let check_bias = |(id, bias)| Ok((id, check("logit_bias", bias, -100.0..=100.0)?));
        biases.into_iter().map(check_bias).collect::<Result<_>>()
    };
    Ok(SamplingOverrides {
        temperature: take_within(fields, &["temperature", "temp"], 0.0..=2.0)?,
        top_p: take_within(fields, &["top_p"], 0.0..=1.0)?,
        min_p: take_within(fields, &["min_p"], 0.0..=1.0)?,
        presence_penalty: take_within(fields, &["presence_penalty"], -2.0..=2.0)?,
        frequency_penalty: take_within(fields, &["frequency_penalty"], -2.0..=2.0)?,
        top_k: take_count(fields, &["top_k"])?.map(Option::unwrap_or_default),
        // The first name is vLLM's, and the second llama.cpp's.
        repetition_penalty: fields.take_any(&["repetition_penalty", "repeat_penalty"])?,
        repetition_context_size: take_count(fields, &["repetition_context_size", "repeat_last_n"])?,
        // To vLLM and llama.cpp, -1 is no seed. Any other negative seed stands for its bits.
        seed: fields.take::<i128>("seed")?.map(|seed| (seed != -1).then_some(seed as u64)),
        logit_bias: fields.take("logit_bias")?.map(check_biases).transpose()?,
    })
}

fn set<T>(setting: &mut T, given: Option<T>) {
    if let Some(value) = given {
        *setting = value;
    }
}
