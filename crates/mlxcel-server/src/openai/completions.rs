//! `POST /v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use mlxcel::serving::shared_tokenizer;
use mlxcel::{Answer, Event, Infill, Prompt, Token, Tokenizer};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, from_str, json};

use super::choice::{Choice, finish_reason};
use super::choices::Choices;
use super::rollout::{PromptFields, Rollout, RolloutParams};
use crate::error::{ApiError, Result};
use crate::reply::{self, RawJson, finite, name_by_id, to_raw_json};
use crate::request::{GenerationParams, Received, count_values, take_format, take_logprobs};
use crate::state::Server;

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

/// Tries each form of `prompt` on its JSON text. An untagged enum would first build a tree of it all.
fn read_prompts(json: &RawValue, most: usize) -> Result<Vec<Prompt>> {
    let json = json.get();
    if let Ok(ids) = from_str(json) {
        return Ok(vec![Prompt::Tokens(ids)]);
    }
    if count_values(json, 1) > most {
        let complaint =
            format!("is a list of more than the {most} that the batch and the queue hold");
        return Err(ApiError::invalid("prompt", complaint));
    }
    (from_str(json).map(|text| vec![Prompt::Text(text)]))
        .or_else(|_| from_str(json).map(|all: Vec<_>| all.into_iter().map(Prompt::Text).collect()))
        .or_else(|_| {
            from_str(json).map(|all: Vec<_>| all.into_iter().map(Prompt::Tokens).collect())
        })
        .map_err(|_| {
            let complaint = "is wrong: expected a text, a list of token ids, or a list of either";
            ApiError::invalid("prompt", complaint)
        })
}

/// The gap between the only one of `prompts` and `suffix`.
fn gap(prompts: Vec<Prompt>, suffix: String, echo: bool) -> Result<Prompt> {
    match <[Prompt; 1]>::try_from(prompts) {
        _ if echo => Err(ApiError::invalid("suffix", "cannot be used with `echo`")),
        Ok([Prompt::Text(prefix)]) => Ok(Prompt::Infill(Infill::new(prefix, suffix))),
        _ => Err(ApiError::invalid("suffix", "needs a `prompt` that is one text")),
    }
}

pub(crate) async fn complete_text(
    State(server): State<Arc<Server>>,
    mut fields: Received,
) -> Result<Response> {
    let lease = server.models.acquire(fields.model()).await?;
    let mut prompts = read_prompts(&fields.require::<Box<RawValue>>("prompt")?, server.capacity)?;
    let echo = fields.flag("echo")?;
    let best_of = fields.take::<usize>("best_of")?;
    let mut options = lease.defaults();
    options.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    take_logprobs(&mut fields, &mut options)?;
    let top = options.logprobs.then_some(options.top_logprobs);
    if let Some(suffix) = fields.take("suffix")?.filter(|suffix: &String| !suffix.is_empty()) {
        prompts = vec![gap(prompts, suffix, echo)?];
        fields.accept_only("add_special_tokens", &[true.into()])?;
    }
    take_format(&mut fields, &mut options)?;
    let samples = fields.take("n")?.unwrap_or(1);
    let mut request = GenerationParams::take(&mut fields, options, samples)?;
    let rollout_params = RolloutParams::take(&mut fields, &mut request)?;
    if let Some(top) = top.filter(|_| echo) {
        let options = &mut request.options;
        options.prompt_logprobs = true;
        options.prompt_top_logprobs = options.prompt_top_logprobs.map(|count| count.max(top));
    }
    request.options.no_start_token = fields.take("add_special_tokens")? == Some(false);
    let receipt = fields.finish()?;
    if best_of.is_some_and(|best_of| best_of != 1 && best_of != samples) {
        return Err(ApiError::invalid("best_of", "is not supported unless it equals `n`"));
    }

    let tokenizer = shared_tokenizer(lease.model());
    let is_streamed = request.stream;
    let choice = |(index, answer): (usize, &Answer)| TextChoice {
        index,
        is_streamed,
        tokenizer: tokenizer.clone(),
        text: if echo { answer.prompt().text.clone() } else { String::new() },
        first_id: answer.prompt().token_ids.first().copied().filter(|_| echo),
        top: top.unwrap_or(0),
        tokens_as_ids: rollout_params.tokens_as_ids,
        rollout: Rollout::new(&tokenizer, rollout_params, answer),
        scores: top.map(|_| Scores::default()),
        offset: answer.prompt().text.chars().count(),
    };
    let choices = Choices::begin(&lease, &request);
    let protocol = |answers: &[Answer]| choices.of(answers.iter().enumerate().map(choice));
    reply::respond(server, lease, prompts, request, receipt, protocol).await
}

/// `text` and `scores` hold what is not sent yet.
struct TextChoice {
    index: usize,
    is_streamed: bool,
    tokenizer: Arc<Tokenizer>,
    text: String,
    /// The prompt's first token, if the prompt is echoed.
    first_id: Option<u32>,
    /// How many alternatives a token comes with.
    top: usize,
    tokens_as_ids: bool,
    rollout: Rollout,
    scores: Option<Scores>,
    /// The characters before the next token, the prompt's included.
    offset: usize,
}

#[derive(Default, Serialize)]
struct Scores {
    tokens: Vec<String>,
    token_logprobs: Vec<Value>,
    top_logprobs: Vec<Option<RawJson>>,
    text_offset: Vec<usize>,
}

#[derive(Serialize)]
struct Entry {
    index: usize,
    text: String,
    logprobs: Option<Scores>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt: PromptFields,
    finish_reason: Option<&'static str>,
}

impl TextChoice {
    /// A token that is not valid UTF-8 by itself is written in OpenAI's escaped form.
    fn spell(&self, id: u32) -> String {
        let bytes = self.tokenizer.token_bytes(id);
        let escaped =
            |_| bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
        String::from_utf8(bytes.to_vec()).unwrap_or_else(escaped)
    }

    fn name(&self, id: u32) -> String {
        if self.tokens_as_ids { name_by_id(id) } else { self.spell(id) }
    }

    fn score(&mut self, id: u32, logprob: Option<f32>, top: &[(u32, f32)]) {
        if self.scores.is_none() {
            return;
        }
        // The token itself is always among its alternatives.
        let entry = |&(id, logprob): &(u32, f32)| (self.name(id), finite(logprob).into());
        let top = logprob.map(|logprob| {
            to_raw_json(
                &top.iter()
                    .take(self.top)
                    .chain([&(id, logprob)])
                    .map(entry)
                    .collect::<Map<_, _>>(),
            )
        });
        let token = self.name(id);
        let scores = self.scores.get_or_insert_default();
        scores.tokens.push(token);
        scores.token_logprobs.push(json!(logprob.map(finite)));
        scores.top_logprobs.push(top);
        scores.text_offset.push(self.offset);
        let starts_character = |byte: &&u8| **byte & 0xC0 != 0x80;
        self.offset += self.tokenizer.token_bytes(id).iter().filter(starts_character).count();
    }

    fn score_prompt(&mut self, rest: &[Token]) {
        let Some(first) = self.first_id else {
            return;
        };
        let prompt_end = std::mem::take(&mut self.offset);
        self.score(first, None, &[]);
        // A start token that the tokenizer added is no part of the text.
        if !self.text.trim_start().starts_with(self.spell(first).trim_start()) {
            self.offset = 0;
        }
        for token in rest {
            self.score(token.id, token.logprob, &token.top_logprobs);
        }
        self.offset = prompt_end;
    }

    fn entry(&mut self, finish_reason: Option<&'static str>) -> RawJson {
        let text = std::mem::take(&mut self.text);
        let logprobs = self.scores.as_mut().map(std::mem::take);
        let token_ids = self.rollout.take_token_ids();
        let prompt = self.rollout.take_prompt();
        to_raw_json(&Entry { index: self.index, text, logprobs, token_ids, prompt, finish_reason })
    }

    fn chunks(&mut self, finish_reason: Option<&'static str>) -> Vec<RawJson> {
        Vec::from_iter(self.is_streamed.then(|| self.entry(finish_reason)))
    }
}

impl Choice for TextChoice {
    const ID_PREFIX: &str = "cmpl";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn take(&mut self, event: Event) -> Vec<RawJson> {
        self.rollout.note(&event);
        match event {
            Event::PromptScores(tokens) => self.score_prompt(&tokens),
            Event::Token(token) => self.score(token.id, token.logprob, &token.top_logprobs),
            Event::Text(text) => {
                self.text += &text;
                return self.chunks(None);
            }
            Event::Done(completion) => return self.chunks(Some(finish_reason(&completion))),
            _ => {}
        }
        Vec::new()
    }

    fn whole(mut self, finish_reason: &'static str) -> RawJson {
        self.entry(Some(finish_reason))
    }
}
