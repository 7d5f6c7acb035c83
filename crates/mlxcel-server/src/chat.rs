//! `POST /v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use mlxcel::{Answer, Canceller, Completion, Event, Message, Model, ReplyParser, ReplyPart, Token};
use serde_json::{Map, Value, json};

use crate::choice::{Choice, finish_reason, finite};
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

    let mut options = server.settings.defaults.clone();
    options.max_tokens = fields.take("max_completion_tokens")?.or(options.max_tokens);
    options.logprobs = fields.flag("logprobs")?;
    options.top_logprobs = fields.take("top_logprobs")?.unwrap_or(0);
    options.json_schema = forced;
    fields.only("store", &[json!(false)])?;
    fields.only("modalities", &[json!(["text"])])?;
    fields.only("service_tier", &[json!("auto"), json!("default")])?;
    let request = fields.finish(options)?;

    let model = server.model.clone();
    let has_logprobs = request.options.logprobs;
    let is_json = request.options.json_schema.is_some();
    let choice = move |answer: &Answer| ChatChoice {
        model: model.clone(),
        // A schema leaves no room for reasoning, even where the prompt opens it.
        parser: ReplyParser::new(if is_json { "" } else { &answer.prompt().text }, names.clone()),
        after_first_call: (!allows_several).then(|| answer.canceller()),
        content: String::new(),
        reasoning: String::new(),
        calls: Vec::new(),
        logprobs: has_logprobs.then(Vec::new),
        streamed_logprobs: 0,
    };
    reply::respond(server, vec![chat.into()], request, choice).await
}

struct ChatChoice {
    model: Model,
    parser: ReplyParser,
    /// Ends the answer, if it may have only one call.
    after_first_call: Option<Canceller>,
    content: String,
    reasoning: String,
    calls: Vec<Value>,
    logprobs: Option<Vec<Value>>,
    streamed_logprobs: usize,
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
    fn chunk(&mut self, delta: Value, finish_reason: Option<&str>) -> Value {
        let fresh = self
            .logprobs
            .as_ref()
            .map(|all| &all[self.streamed_logprobs..])
            .filter(|fresh| !fresh.is_empty());
        self.streamed_logprobs += fresh.map_or(0, <[_]>::len);
        json!({"delta": delta, "logprobs": fresh.map(|fresh| json!({"content": fresh})),
            "finish_reason": finish_reason})
    }

    fn chunks(&mut self, parts: Vec<ReplyPart>) -> Vec<Value> {
        let mut chunks = Vec::new();
        for part in parts {
            if let Some(delta) = self.delta(part) {
                chunks.push(self.chunk(delta, None));
            }
        }
        chunks
    }

    fn finish_reason(&self, completion: &Completion) -> &'static str {
        match finish_reason(completion) {
            "stop" if !self.calls.is_empty() => "tool_calls",
            reason => reason,
        }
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

    fn take(&mut self, event: &Event) -> Vec<Value> {
        match event {
            Event::Accepted => vec![self.chunk(json!({"role": "assistant", "content": ""}), None)],
            Event::Token(token) => {
                if let Some(all) = &mut self.logprobs {
                    all.push(describe(&self.model, token));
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
                chunks.push(self.chunk(json!({}), Some(self.finish_reason(completion))));
                chunks
            }
            _ => Vec::new(),
        }
    }

    fn whole(self, completion: &Completion) -> Value {
        let finish_reason = self.finish_reason(completion);
        let has_content = !self.content.is_empty() || self.calls.is_empty();
        let mut message = json!({"role": "assistant",
            "content": has_content.then_some(self.content), "refusal": null});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.into();
        }
        let logprobs = self.logprobs.map(|all| json!({"content": all}));
        json!({"message": message, "logprobs": logprobs, "finish_reason": finish_reason})
    }
}
