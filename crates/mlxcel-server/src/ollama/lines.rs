//! An answer as Ollama sends it: one object, or a line of JSON for each piece.

use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};
use mlxcel::{Completion, Event, FinishReason, ReplyPart, Tokenizer};
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::context::Context;
use crate::error::ApiError;
use crate::reply::{JsonLine, JsonObject, Protocol, RawJson, Usage, describe_token, to_raw_json};
use crate::stamps::random_id;

/// Where a reply has the model's text.
pub(super) enum Shape {
    /// In `message`, for `/api/chat`.
    Chat,
    /// In `response`, for `/api/generate`. The context is that of a prompt which is a chat.
    Generate(Option<Context>),
}

pub(super) struct Lines {
    model: String,
    shape: Shape,
    pub is_streamed: bool,
    /// Set if the request asks for log-probabilities.
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub clock: Clock,
    unsent: Unsent,
    calls: usize,
    ending: Option<Ending>,
}

/// Times a request from its arrival.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    arrived: Instant,
    load_time: Duration,
}

#[derive(Default)]
struct Unsent {
    text: String,
    thinking: String,
    calls: Vec<JsonObject>,
    logprobs: Vec<RawJson>,
}

#[derive(Serialize)]
struct Line<'a> {
    model: &'a str,
    created_at: String,
    #[serde(flatten)]
    said: Said,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    logprobs: Vec<RawJson>,
    done: bool,
    #[serde(flatten)]
    ending: Option<Ending>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Said {
    Chat {
        message: Message,
    },
    Generate {
        response: String,
        #[serde(skip_serializing_if = "String::is_empty")]
        thinking: String,
    },
}

#[derive(Serialize)]
struct Message {
    role: &'static str,
    content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<JsonObject>,
}

/// What only the last line has. Durations are in nanoseconds.
#[derive(Default, Serialize)]
struct Ending {
    done_reason: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Vec<u32>>,
    #[serde(flatten)]
    times: Times,
    prompt_eval_count: usize,
    prompt_eval_duration: u64,
    eval_count: usize,
    eval_duration: u64,
}

#[derive(Default, Serialize)]
pub(super) struct Times {
    total_duration: u64,
    load_duration: u64,
}

impl Clock {
    pub fn start() -> Self {
        Self { arrived: Instant::now(), load_time: Duration::ZERO }
    }

    /// Notes that the model is ready now.
    pub fn loaded(self) -> Self {
        Self { load_time: self.arrived.elapsed(), ..self }
    }

    pub fn times(self) -> Times {
        Times {
            total_duration: self.arrived.elapsed().as_nanos() as u64,
            load_duration: self.load_time.as_nanos() as u64,
        }
    }
}

impl Lines {
    pub fn new(model: &str, shape: Shape, clock: Clock) -> Self {
        Self {
            model: model.into(),
            shape,
            is_streamed: false,
            tokenizer: None,
            clock,
            unsent: Unsent::default(),
            calls: 0,
            ending: None,
        }
    }

    /// The whole reply to a request that generates nothing.
    pub fn only_done(mut self, done_reason: &'static str) -> RawJson {
        let times = self.clock.times();
        self.line(Some(Ending { done_reason, times, ..Ending::default() }))
    }

    fn add_call(&mut self, name: &str, arguments: String) {
        // As text, a number keeps all its digits.
        let arguments = RawValue::from_string(arguments).ok();
        let function = JsonObject::of(json!({"index": self.calls, "name": name}));
        let call = JsonObject::of(json!({"id": random_id(9)}));
        self.unsent.calls.push(call.with("function", function.with("arguments", arguments)));
        self.calls += 1;
    }

    fn end(&mut self, completion: &Completion, usage: &Usage) -> Ending {
        // Clients divide by these durations, so none is 0.
        let time_for = |tokens: usize, rate: f64| {
            if rate > 0.0 { ((tokens as f64 / rate * 1e9) as u64).max(1) } else { 1 }
        };
        let mut context = None;
        if let Shape::Generate(Some(earlier)) = &mut self.shape {
            let texts = completion.parts.iter().filter_map(|part| match part {
                ReplyPart::Text(text) => Some(text.as_str()),
                _ => None,
            });
            earlier.turns.push(texts.collect());
            context = Some(earlier.to_numbers());
        }
        let is_cut = completion.finish_reason == FinishReason::Length;
        Ending {
            done_reason: if is_cut { "length" } else { "stop" },
            context,
            times: self.clock.times(),
            prompt_eval_count: usage.prompt,
            prompt_eval_duration: time_for(usage.prompt - usage.cached, completion.prefill_tps),
            eval_count: usage.generated,
            eval_duration: time_for(usage.generated, completion.decode_tps),
        }
    }

    fn line(&mut self, ending: Option<Ending>) -> RawJson {
        let Unsent { text, thinking, calls, logprobs } = take(&mut self.unsent);
        let said = match self.shape {
            Shape::Chat => {
                let message =
                    Message { role: "assistant", content: text, thinking, tool_calls: calls };
                Said::Chat { message }
            }
            Shape::Generate(_) => Said::Generate { response: text, thinking },
        };
        let created_at = timestamp(SystemTime::now());
        let done = ending.is_some();
        to_raw_json(&Line { model: &self.model, created_at, said, logprobs, done, ending })
    }

    fn last_line(mut self) -> RawJson {
        let ending = self.ending.take().unwrap_or_default();
        self.line(Some(ending))
    }
}

impl Protocol<JsonLine> for Lines {
    fn take(&mut self, _: usize, event: Event, usage: &Usage) -> Vec<JsonLine> {
        let has_parts = !matches!(self.shape, Shape::Generate(None));
        match event {
            Event::Text(text) if !has_parts => self.unsent.text += &text,
            Event::Part(ReplyPart::Text(text)) => self.unsent.text += &text,
            Event::Part(ReplyPart::Reasoning(text)) => self.unsent.thinking += &text,
            Event::Part(ReplyPart::ToolCall { name, arguments_json, .. }) => {
                self.add_call(&name, arguments_json);
            }
            Event::Token(token) => {
                let describe = |tokenizer| describe_token(tokenizer, &token, false);
                self.unsent.logprobs.extend(self.tokenizer.as_deref().map(describe));
                return Vec::new();
            }
            Event::Done(completion) => {
                self.ending = Some(self.end(&completion, usage));
                return Vec::new();
            }
            _ => return Vec::new(),
        }
        Vec::from_iter(self.is_streamed.then(|| JsonLine(self.line(None))))
    }

    fn keep_alive(&mut self) -> JsonLine {
        JsonLine(self.line(None))
    }

    fn close(self, outcome: Result<&Usage, &ApiError>) -> Vec<JsonLine> {
        vec![JsonLine(match outcome {
            Ok(_) => self.last_line(),
            Err(error) => to_raw_json(&error.ollama_body()),
        })]
    }

    fn whole(self, _: &Usage) -> RawJson {
        self.last_line()
    }
}

pub(super) fn timestamp(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true)
}
