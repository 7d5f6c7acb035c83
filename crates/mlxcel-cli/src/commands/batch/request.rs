//! One request of a batch. What it leaves out comes from the flags.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use mlxcel::{BatchRequest, GenerateOptions, Image, Sampling, Tokenizer, ToolChoice};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::args::{PromptStyle, Source};
use crate::files::{Conversation, Fields, unwrap_schema};

/// Fields that say whose request it is, or how an API would deliver it.
const LABELS: [&str; 10] = [
    "id",
    "custom_id",
    "method",
    "url",
    "model",
    "user",
    "metadata",
    "stream",
    "stream_options",
    "store",
];

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, a list of messages or a list of token ids")]
enum Given {
    Text(String),
    Tokens(Vec<u32>),
    Messages(Vec<Map<String, Value>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Texts {
    One(String),
    Many(Vec<String>),
}

impl Texts {
    fn into_list(self) -> Vec<String> {
        match self {
            Self::One(text) => vec![text],
            Self::Many(texts) => texts,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false or a number of alternatives")]
enum Scores {
    Switch(bool),
    Alternatives(usize),
}

pub struct Line {
    pub request: BatchRequest,
    /// The names of its fields that a request does not have.
    pub extra_fields: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn read(
    line: Value,
    tokenizer: &Tokenizer,
    style: &PromptStyle,
    defaults: &GenerateOptions,
) -> Result<Line> {
    let Value::Object(mut line) = line else {
        bail!("expected an object with a `prompt`, `messages` or `prompt_ids`");
    };
    let mut style = style.clone();
    // OpenAI's batch files wrap a request to one of its routes.
    if line.get("body").is_some_and(Value::is_object)
        && let Some(Value::Object(body)) = line.shift_remove("body")
    {
        if body.get("prompt").is_some_and(Value::is_string) {
            style = style.without_template();
        }
        line.extend(body);
    }
    let mut fields = Fields::new(line);
    let source = take_source(&mut fields)?;
    let images = fields.take::<Texts>(&["images"])?.map_or(Vec::new(), Texts::into_list);
    let variables = take_variables(&mut fields)?;
    let samples = fields.take(&["n"])?.unwrap_or(1);
    let mut options = defaults.clone();
    options.cache_salt = fields.take(&["cache_salt"])?;
    take_limits(&mut fields, &mut options)?;
    take_scores(&mut fields, &mut options)?;
    take_sampling(&mut fields, &mut options.sampling)?;
    take_tool_choice(&mut fields, &mut options)?;
    let warnings = take_schema(&mut fields, &mut options)?;
    ensure!(fields.take::<Value>(&["tools"])?.is_none(), "`tools` go with `messages`");
    for (name, default) in [("continue_final_message", false), ("add_generation_prompt", true)] {
        let is_default = fields.take::<bool>(&[name])?.is_none_or(|given| given == default);
        ensure!(is_default, "`{name}` goes with `messages`");
    }
    fields.pass_over(&LABELS);
    let extra_fields = fields.finish()?;

    let source = source.context("a request needs a `prompt`, `messages` or `prompt_ids`")?;
    let images = images.iter().map(PathBuf::from).map(Image::open).collect::<Result<_, _>>()?;
    let prompt = style.with_variables(variables).prompt(source, images, tokenizer)?;
    let mut request = BatchRequest::new(prompt, options);
    request.samples = samples;
    Ok(Line { request, extra_fields, warnings })
}

fn take_source(fields: &mut Fields) -> Result<Option<Source>> {
    let prompt = match fields.take(&["prompt"])? {
        Some(Given::Text(text)) => Some(Source::Text(text)),
        Some(Given::Tokens(ids)) => Some(Source::Tokens(ids)),
        Some(Given::Messages(messages)) => {
            Some(Source::Conversation(Conversation::of(messages, fields)?))
        }
        None => None,
    };
    let conversation = Conversation::take(fields)?.map(Source::Conversation);
    let ids = fields.take(&["prompt_ids", "prompt_token_ids"])?.map(Source::Tokens);
    let mut sources = [prompt, conversation, ids].into_iter().flatten();
    let source = sources.next();
    ensure!(
        sources.next().is_none(),
        "a request needs exactly one of `prompt`, `messages` and `prompt_ids`"
    );
    Ok(source)
}

fn take_variables(fields: &mut Fields) -> Result<Map<String, Value>> {
    let mut variables = Map::new();
    if let Some(effort) = fields.take::<String>(&["reasoning_effort"])? {
        variables.insert("enable_thinking".into(), (effort != "none").into());
        variables.insert("reasoning_effort".into(), effort.into());
    }
    variables.extend(fields.take::<Map<_, _>>(&["chat_template_kwargs"])?.unwrap_or_default());
    Ok(variables)
}

fn take_tool_choice(fields: &mut Fields, options: &mut GenerateOptions) -> Result<()> {
    options.parallel_tool_calls = fields.take(&["parallel_tool_calls"])?;
    let choice = fields.take::<Value>(&["tool_choice"])?.unwrap_or("auto".into());
    options.tool_choice = match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name.into()),
        _ => bail!("`tool_choice` must be auto, none, required or a function"),
    };
    Ok(())
}

fn take_limits(fields: &mut Fields, options: &mut GenerateOptions) -> Result<()> {
    let older = fields.take::<i64>(&["max_tokens", "max_new_tokens"])?;
    if let Some(limit) = fields.take(&["max_completion_tokens"])?.or(older) {
        ensure!(limit >= -1, "`max_tokens` is {limit}, but must be at least 0, or -1 for no limit");
        options.max_tokens = usize::try_from(limit).ok();
    }
    set(&mut options.min_tokens, fields.take(&["min_tokens"])?);
    set(&mut options.stop, fields.take(&["stop"])?.map(Texts::into_list));
    options.stop_tokens.extend(fields.take::<Vec<u32>>(&["stop_token_ids"])?.unwrap_or_default());
    set(&mut options.include_stop, fields.take(&["include_stop_str_in_output"])?);
    set(&mut options.skip_special_tokens, fields.take(&["skip_special_tokens"])?);
    set(&mut options.ignore_eos, fields.take(&["ignore_eos"])?);
    Ok(())
}

fn take_scores(fields: &mut Fields, options: &mut GenerateOptions) -> Result<()> {
    let generated = fields.take(&["logprobs"])?;
    let of_prompt = fields.take(&["prompt_logprobs"])?;
    let is_stated = generated.is_some() || of_prompt.is_some();
    for (given, is_on) in
        [(generated, &mut options.logprobs), (of_prompt, &mut options.prompt_logprobs)]
    {
        match given {
            Some(Scores::Switch(switch)) => *is_on = switch,
            Some(Scores::Alternatives(count)) => {
                *is_on = true;
                options.top_logprobs = options.top_logprobs.max(count);
            }
            None => {}
        }
    }
    if let Some(count) = fields.take(&["top_logprobs"])? {
        options.top_logprobs = count;
        options.logprobs |= count > 0 && !is_stated;
    }
    Ok(())
}

fn take_sampling(fields: &mut Fields, sampling: &mut Sampling) -> Result<()> {
    set(&mut sampling.temperature, fields.take(&["temperature", "temp"])?);
    set(&mut sampling.top_p, fields.take(&["top_p"])?);
    set(&mut sampling.min_p, fields.take(&["min_p"])?);
    if let Some(count) = fields.take::<i64>(&["top_k"])? {
        ensure!(count >= -1, "`top_k` is {count}, but must be at least 1, or 0 or -1 to keep all");
        sampling.top_k = usize::try_from(count).unwrap_or(0);
    }
    set(&mut sampling.repetition_penalty, fields.take(&["repetition_penalty", "repeat_penalty"])?);
    set(&mut sampling.presence_penalty, fields.take(&["presence_penalty"])?);
    set(&mut sampling.frequency_penalty, fields.take(&["frequency_penalty"])?);
    let biases = fields.take::<BTreeMap<u32, f32>>(&["logit_bias"])?;
    set(&mut sampling.logit_bias, biases.map(Vec::from_iter));
    // llama.cpp's -1 asks for a random seed. Any other negative one stands for its bits.
    let seed = fields.take::<i128>(&["seed"])?;
    set(&mut sampling.seed, seed.map(|seed| (seed != -1).then_some(seed as u64)));
    Ok(())
}

/// Returns warnings about the schema.
fn take_schema(fields: &mut Fields, options: &mut GenerateOptions) -> Result<Vec<String>> {
    options.regex = fields.take(&["regex"])?;
    let schema = fields.take::<Value>(&["json_schema", "response_format"])?;
    let Some((schema, warnings)) =
        schema.filter(|schema| schema["type"] != "text").map(unwrap_schema)
    else {
        return Ok(Vec::new());
    };
    options.json_schema = Some(schema);
    Ok(warnings)
}

fn set<T>(setting: &mut T, given: Option<T>) {
    if let Some(value) = given {
        *setting = value;
    }
}
