//! `POST /v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use mlxcel::{Answer, Completion, Event, Model, Prompt, Token};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::choice::{Choice, finish_reason, finite};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::reply;
use crate::state::Server;

/// OpenAI's, for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

pub(crate) async fn complete(
    State(server): State<Arc<Server>>,
    mut fields: Fields,
) -> Result<Response> {
    let prompts: Vec<Prompt> = match fields.require("prompt")? {
        Prompts::Text(text) => vec![Prompt::Text(text)],
        Prompts::Tokens(ids) => vec![Prompt::Tokens(ids)],
        Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
        Prompts::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
    };
    let echo = fields.flag("echo")?;
    let top = fields.take("logprobs")?;
    let best_of = fields.take::<usize>("best_of")?;
    let mut options = server.settings.defaults.clone();
    options.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    options.logprobs = top.is_some();
    options.prompt_logprobs = echo && top.is_some();
    options.top_logprobs = top.unwrap_or(0);
    fields.only("suffix", &[json!("")])?;
    let request = fields.finish(options)?;
    if best_of.is_some_and(|best_of| best_of != 1 && best_of != request.samples) {
        return Err(ApiError::invalid("best_of", "is not supported unless it equals `n`"));
    }

    let model = server.model.clone();
    let choice = move |answer: &Answer| TextChoice {
        model: model.clone(),
        text: if echo { answer.prompt().text.clone() } else { String::new() },
        first_id: answer.prompt().token_ids.first().copied(),
        scores: top.map(|_| Vec::new()),
        offset: answer.prompt().text.chars().count(),
        streamed: Progress::default(),
    };
    reply::respond(server, prompts, request, choice).await
}

struct TextChoice {
    model: Model,
    text: String,
    first_id: Option<u32>,
    scores: Option<Vec<Score>>,
    /// The characters before the next token, the prompt's included.
    offset: usize,
    streamed: Progress,
}

/// How much of a choice's text and of its scores has been sent.
#[derive(Clone, Copy, Default)]
struct Progress {
    bytes: usize,
    scores: usize,
}

struct Score {
    token: String,
    logprob: Option<f32>,
    top: Option<Map<String, Value>>,
    offset: usize,
}

impl TextChoice {
    /// A token that is no whole text is written in OpenAI's escaped form.
    fn spell(&self, id: u32) -> String {
        let bytes = self.model.tokenizer().token_bytes(id);
        let escaped =
            |_| bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
        String::from_utf8(bytes.to_vec()).unwrap_or_else(escaped)
    }

    fn score(&mut self, id: u32, logprob: Option<f32>, top: &[(u32, f32)]) {
        if self.scores.is_none() {
            return;
        }
        // The token itself is always among its alternatives.
        let entry = |&(id, logprob): &(u32, f32)| (self.spell(id), finite(logprob).into());
        let top = logprob.map(|logprob| top.iter().chain([&(id, logprob)]).map(entry).collect());
        let score =
            Score { token: self.spell(id), logprob: logprob.map(finite), top, offset: self.offset };
        let starts_character = |byte: &&u8| **byte & 0xC0 != 0x80;
        self.offset +=
            self.model.tokenizer().token_bytes(id).iter().filter(starts_character).count();
        self.scores.get_or_insert_default().push(score);
    }

    fn score_prompt(&mut self, rest: &[Token]) {
        let prompt_end = std::mem::take(&mut self.offset);
        if let Some(first) = self.first_id {
            self.score(first, None, &[]);
            // A start token that the tokenizer added is no part of the text.
            if !self.text.trim_start().starts_with(self.spell(first).trim_start()) {
                self.offset = 0;
            }
        }
        for token in rest {
            self.score(token.id, token.logprob, &token.top_logprobs);
        }
        self.offset = prompt_end;
    }

    /// Everything after the text and the scores counted in `from`.
    fn entry(&self, from: Progress, finish_reason: Option<&str>) -> Value {
        let logprobs = self.scores.as_ref().map(|scores| {
            let column = |cell: fn(&Score) -> Value| {
                scores[from.scores..].iter().map(cell).collect::<Value>()
            };
            json!({
                "tokens": column(|score| json!(score.token)),
                "token_logprobs": column(|score| json!(score.logprob)),
                "top_logprobs": column(|score| json!(score.top)),
                "text_offset": column(|score| json!(score.offset)),
            })
        });
        json!({"text": self.text[from.bytes..], "logprobs": logprobs, "finish_reason": finish_reason})
    }

    fn chunk(&mut self, finish_reason: Option<&str>) -> Value {
        let chunk = self.entry(self.streamed, finish_reason);
        let scores = self.scores.as_ref().map_or(0, Vec::len);
        self.streamed = Progress { bytes: self.text.len(), scores };
        chunk
    }
}

impl Choice for TextChoice {
    const ID_PREFIX: &str = "cmpl";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn take(&mut self, event: &Event) -> Vec<Value> {
        match event {
            Event::PromptScores(tokens) => self.score_prompt(tokens),
            Event::Token(token) => self.score(token.id, token.logprob, &token.top_logprobs),
            Event::Text(text) => {
                self.text += text;
                return vec![self.chunk(None)];
            }
            Event::Done(completion) => return vec![self.chunk(Some(finish_reason(completion)))],
            _ => {}
        }
        Vec::new()
    }

    fn whole(self, completion: &Completion) -> Value {
        self.entry(Progress::default(), Some(finish_reason(completion)))
    }
}
