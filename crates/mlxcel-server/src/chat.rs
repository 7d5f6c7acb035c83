//! `POST /v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use mlxcel::{Answer, Canceller, Event, Message, Model, ReplyParser, ReplyPart, Token};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::choice::{Choice, Written, finish_reason, finite, write};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::reply;
use crate::stamps::random_id;
use crate::state::Server;
use crate::tools::Tools;

pub(crate) async fn complete(
    State(server): State<Arc<Server>>,
    mut fields: Fields,
) -> Result<Response> {
    let lease = server.models.acquire(fields.model()).await?;
    let messages: Vec<Map<String, Value>> = fields.require("messages")?;
    let messages = messages.into_iter().enumerate().map(|(index, mut fields)| {
        // In OpenAI's API, a null is the same as no field.
        fields.retain(|_, value| !value.is_null());
        Message::try_from(fields).map_err(|error| {
            ApiError::invalid(&format!("messages[{index}]"), format!("is wrong: {error}"))
        })
    });
    let messages: Vec<Message> = messages.collect::<Result<_>>()?;
    let Tools { offered, names, forced, allows_several } = Tools::take(&mut fields)?;
    let mut chat = server.settings.chat.clone();
    chat.tools = offered;
    if messages.first().is_none_or(Message::is_system) {
        chat.messages.clear();
    }
    chat.messages.extend(messages);
    chat.variables.extend(fields.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());

    let mut options = lease.defaults();
    let max_completion_tokens = fields.take("max_completion_tokens")?;
    options.logprobs = fields.flag("logprobs")?;
    options.top_logprobs = fields.take("top_logprobs")?.unwrap_or(0);
    options.json_schema = forced;
    fields.only("store", &[json!(false)])?;
    fields.only("modalities", &[json!(["text"])])?;
    fields.only("service_tier", &[json!("auto"), json!("default")])?;
    let mut request = fields.finish(options)?;
    request.options.max_tokens = max_completion_tokens.or(request.options.max_tokens);

    let model = lease.model().clone();
    let has_logprobs = request.options.logprobs;
    let is_json = request.options.json_schema.is_some();
    let is_streamed = request.stream;
    let choice = move |index, answer: &Answer| ChatChoice {
        index,
        is_streamed,
        model: model.clone(),
        // A schema leaves no room for reasoning, even where the prompt opens it.
        parser: ReplyParser::new(if is_json { "" } else { &answer.prompt().text }, names.clone()),
        after_first_call: (!allows_several).then(|| answer.canceller()),
        content: String::new(),
        reasoning: String::new(),
        calls: Vec::new(),
        logprobs: has_logprobs.then(Vec::new),
    };
    reply::respond(server, lease, vec![chat.into()], request, choice).await
}

#[derive(Serialize)]
struct Entry {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Value>,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Logprobs {
    content: Vec<Written>,
}

struct ChatChoice {
    index: usize,
    is_streamed: bool,
    model: Model,
    parser: ReplyParser,
    /// Ends the answer, if it may have only one call.
    after_first_call: Option<Canceller>,
    content: String,
    reasoning: String,
    calls: Vec<Value>,
    /// Those that are not sent yet.
    logprobs: Option<Vec<Written>>,
}

impl ChatChoice {
    fn delta(&mut self, part: ReplyPart) -> Option<Value> {
        if self.after_first_call.is_some() && !self.calls.is_empty() {
            return None;
        }
        match part {
            ReplyPart::Text(text) => {
                self.content += &text;
                Some(json!({"content": text}))
            }
            ReplyPart::Reasoning(text) => {
                self.reasoning += &text;
                Some(json!({"reasoning_content": text}))
            }
            ReplyPart::ToolCall { name, arguments, .. } => {
                let function = json!({"name": name, "arguments": arguments.to_string()});
                let mut call =
                    json!({"id": random_id(9), "type": "function", "function": function});
                self.calls.push(call.clone());
                if let Some(answer) = &self.after_first_call {
                    answer.cancel();
                }
                call["index"] = (self.calls.len() - 1).into();
                Some(json!({"tool_calls": [call]}))
            }
            _ => None,
        }
    }

    /// A chunk, with the log-probabilities of the tokens since the one before.
    fn chunk(&mut self, delta: Value, finish_reason: Option<&'static str>) -> Option<Written> {
        if !self.is_streamed {
            return None;
        }
        let fresh = self.logprobs.as_mut().map(std::mem::take).filter(|fresh| !fresh.is_empty());
        let logprobs = fresh.map(|content| Logprobs { content });
        let index = self.index;
        Some(write(&Entry { index, delta: Some(delta), message: None, logprobs, finish_reason }))
    }

    fn chunks(&mut self, parts: Vec<ReplyPart>) -> Vec<Written> {
        let chunk = |part| {
            let delta = self.delta(part)?;
            self.chunk(delta, None)
        };
        parts.into_iter().filter_map(chunk).collect()
    }

    fn finish_reason(&self, plain: &'static str) -> &'static str {
        if plain == "stop" && !self.calls.is_empty() { "tool_calls" } else { plain }
    }
}

fn describe(model: &Model, token: &Token) -> Value {
    let entry = |&(id, logprob): &(u32, f32)| {
        let bytes = model.tokenizer().token_bytes(id);
        json!({"token": String::from_utf8_lossy(bytes), "logprob": finite(logprob), "bytes": bytes})
    };
    let mut own = entry(&(token.id, token.logprob.unwrap_or(f32::NEG_INFINITY)));
    own["top_logprobs"] = token.top_logprobs.iter().map(entry).collect();
    own
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn take(&mut self, event: &Event) -> Vec<Written> {
        match event {
            Event::Accepted => {
                Vec::from_iter(self.chunk(json!({"role": "assistant", "content": ""}), None))
            }
            Event::Token(token) => {
                if let Some(all) = &mut self.logprobs {
                    all.push(write(&describe(&self.model, token)));
                }
                Vec::new()
            }
            Event::Text(text) => {
                let parts = self.parser.push(text);
                self.chunks(parts)
            }
            Event::Done(completion) => {
                let parts = self.parser.finish();
                let mut chunks = self.chunks(parts);
                let reason = self.finish_reason(finish_reason(completion));
                chunks.extend(self.chunk(json!({}), Some(reason)));
                chunks
            }
            _ => Vec::new(),
        }
    }

    fn whole(self, finish_reason: &'static str) -> Written {
        let finish_reason = Some(self.finish_reason(finish_reason));
        let has_content = !self.content.is_empty() || self.calls.is_empty();
        let mut message = json!({"role": "assistant",
            "content": has_content.then_some(self.content), "refusal": null});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.into();
        }
        let logprobs = self.logprobs.map(|content| Logprobs { content });
        let index = self.index;
        write(&Entry { index, delta: None, message: Some(message), logprobs, finish_reason })
    }
}
