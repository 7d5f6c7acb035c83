//! `mlxcel generate --batch`: JSON Lines in and out.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use mlxcel::{BatchRequest, GenerateOptions, Image, Message, Model};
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

    // Lines are read ahead of their results. Each waits here, with its error if it is no request.
    let read = RefCell::new(VecDeque::new());
    let requests = lines.iter().filter_map(|&(line, text)| {
        let id =
            serde_json::from_str::<Value>(text).ok().and_then(|fields| fields.get("id").cloned());
        let request = serde_json::from_str::<Line>(text)
            .map_err(Into::into)
            .and_then(|line| line.request(model, style, defaults));
        read.borrow_mut().push_back((
            Origin { line, id },
            request.as_ref().err().map(|error| format!("{error:#}")),
        ));
        request.ok()
    });
    let (mut results, bar, mut failures) =
        (model.generate_batch(requests).peekable(), terminal::count_bar(lines.len()), 0);
    loop {
        results.peek();
        let Some((origin, refusal)) = read.borrow_mut().pop_front() else {
            break;
        };
        let result =
            refusal.map(Err).or_else(|| Some(results.next()?.map_err(|error| error.to_string())));
        let (origin, result) = (&origin, result.expect("every request has a result"));
        failures += usize::from(result.is_err());
        bar.suspend(|| match result {
            Ok(samples) => (samples.iter().enumerate()).try_for_each(|(sample, done)| {
                terminal::print_json(&Output::Answer { origin, sample, record: Record::of(done) })
            }),
            Err(error) => terminal::print_json(&Output::Failure { origin, error }),
        })?;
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
