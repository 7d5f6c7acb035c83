//! `mlxcel generate --batch`: JSON Lines in and out.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use mlxcel::{BatchRequest, Completion, GenerateOptions, Image, Message, Model};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::args::{Conversation, PromptStyle, Source};
use crate::record::Record;
use crate::terminal;

/// One request. What it leaves out comes from the flags.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a `prompt`, `messages` or `prompt_ids`")]
struct Line {
    #[serde(rename = "id")]
    _id: Option<Value>,
    prompt: Option<String>,
    messages: Option<Vec<Message>>,
    tools: Option<Vec<Value>>,
    prompt_ids: Option<Vec<u32>>,
    images: Option<Vec<PathBuf>>,
    n: Option<usize>,
    max_tokens: Option<usize>,
    #[serde(alias = "temp")]
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<usize>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    seed: Option<u64>,
    stop: Option<Stops>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    prompt_logprobs: Option<bool>,
    json_schema: Option<Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`stop` must be a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

impl Line {
    fn request(
        self,
        model: &Model,
        style: &PromptStyle,
        defaults: &GenerateOptions,
    ) -> Result<BatchRequest> {
        let source = match (self.prompt, self.messages, self.prompt_ids, self.tools) {
            (Some(text), None, None, None) => Source::Text(text),
            (None, Some(messages), None, tools) => {
                Source::Conversation(Conversation { messages, tools })
            }
            (None, None, Some(ids), None) => Source::Tokens(ids),
            _ => bail!(
                "a request needs exactly one of `prompt`, `messages` and `prompt_ids`; `tools` go \
                 with `messages`"
            ),
        };
        let images = self.images.iter().flatten().map(Image::open).collect::<Result<_, _>>()?;
        let mut request =
            BatchRequest::new(style.prompt(source, images, model.tokenizer())?, defaults.clone());
        let options = &mut request.options;
        set(&mut request.samples, self.n);
        set(&mut options.max_tokens, self.max_tokens.map(Some));
        set(
            &mut options.stop,
            self.stop.map(|stops| match stops {
                Stops::One(stop) => vec![stop],
                Stops::Many(stops) => stops,
            }),
        );
        set(&mut options.stop_tokens, self.stop_token_ids);
        set(&mut options.ignore_eos, self.ignore_eos);
        set(&mut options.logprobs, self.logprobs);
        set(&mut options.top_logprobs, self.top_logprobs);
        set(&mut options.prompt_logprobs, self.prompt_logprobs);
        set(&mut options.json_schema, self.json_schema.map(Some));
        let sampling = &mut options.sampling;
        set(&mut sampling.temperature, self.temperature);
        set(&mut sampling.top_p, self.top_p);
        set(&mut sampling.top_k, self.top_k);
        set(&mut sampling.min_p, self.min_p);
        set(&mut sampling.repetition_penalty, self.repetition_penalty);
        set(&mut sampling.presence_penalty, self.presence_penalty);
        set(&mut sampling.frequency_penalty, self.frequency_penalty);
        set(&mut sampling.logit_bias, self.logit_bias.map(Vec::from_iter));
        set(&mut sampling.seed, self.seed.map(Some));
        Ok(request)
    }
}

fn set<T>(setting: &mut T, given: Option<T>) {
    if let Some(value) = given {
        *setting = value;
    }
}

/// What ties a record to its request.
#[derive(Serialize)]
struct Origin {
    line: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Value>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Output<'a> {
    Answer {
        #[serde(flatten)]
        origin: &'a Origin,
        sample: usize,
        #[serde(flatten)]
        record: Record<'a>,
    },
    Failure {
        #[serde(flatten)]
        origin: &'a Origin,
        error: String,
    },
}

pub fn run(
    model: &Model,
    text: &str,
    style: &PromptStyle,
    defaults: &GenerateOptions,
) -> Result<()> {
    // Files that were joined have a byte-order mark on a later line too.
    let lines = (1..)
        .zip(text.lines())
        .map(|(number, line)| (number, line.trim_start_matches('\u{feff}').trim()));
    let lines: Vec<(usize, &str)> = lines.filter(|(_, line)| !line.is_empty()).collect();
    ensure!(!lines.is_empty(), "the batch has no requests");

    let requests = lines
        .iter()
        .map(|(_, text)| serde_json::from_str::<Line>(text)?.request(model, style, defaults));
    let bar = terminal::count_bar(lines.len());
    let mut failures = 0;
    for (&(line, text), result) in lines.iter().zip(model.try_generate_batch(requests)) {
        // A line that is no valid request may still have an id.
        let fields = serde_json::from_str::<Value>(text).unwrap_or_default();
        let origin = Origin { line, id: fields.get("id").cloned() };
        failures += usize::from(result.is_err());
        bar.suspend(|| print_result(&origin, result))?;
        bar.inc(1);
    }
    bar.finish_and_clear();
    ensure!(
        failures == 0,
        "{failures} of {} requests failed; their records have an `error`",
        lines.len()
    );
    Ok(())
}

fn print_result(origin: &Origin, result: Result<Vec<Completion>>) -> Result<()> {
    match result {
        Ok(samples) => {
            for (sample, completion) in samples.iter().enumerate() {
                let record = Record::of(completion);
                terminal::print_json(&Output::Answer { origin, sample, record })?;
            }
            Ok(())
        }
        Err(error) => {
            terminal::print_json(&Output::Failure { origin, error: format!("{error:#}") })
        }
    }
}
