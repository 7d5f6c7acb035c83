//! An answer as a response's output items, whole or in events.

use std::collections::HashMap;

use mlxcel::{Event, FinishReason, Model};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::reply::{
    Block, Blocks, Change, Frame, Kind, Protocol, Usage, Written, describe_token, named_frame,
    write,
};
use crate::request::{ToolKind, Tools};
use crate::stamps::now;

pub(super) struct ResponseEvents {
    /// As it is while in progress.
    response: Value,
    tools: Tools,
    blocks: Blocks,
    is_cut_off: bool,
    sequence_number: usize,
    /// `None` unless log-probabilities were asked for.
    model: Option<Model>,
    /// Those of the tokens since the last piece, and those of each text, by its index.
    pending_logprobs: Vec<Value>,
    logprobs: HashMap<usize, Vec<Value>>,
}

impl ResponseEvents {
    pub fn new(response: Value, tools: Tools, model: Option<Model>) -> Self {
        Self {
            response,
            tools,
            blocks: Blocks::default(),
            is_cut_off: false,
            sequence_number: 0,
            model,
            pending_logprobs: Vec::new(),
            logprobs: HashMap::new(),
        }
    }

    fn frame(&mut self, name: &str, mut data: Value) -> Frame {
        data["type"] = format!("response.{name}").into();
        data["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        named_frame(&data)
    }

    fn frames(&mut self, (index, change): (usize, Change)) -> Vec<Frame> {
        let block = &self.blocks.all[index];
        let (stream, field) = names_for(&block.kind);
        let item = self.item(index, matches!(change, Change::Closed));
        let is_text = matches!(block.kind, Kind::Text);
        let has_part = is_text || matches!(block.kind, Kind::Reasoning);
        let mut within = json!({"item_id": item["id"], "output_index": index});
        if has_part {
            within["content_index"] = 0.into();
        }
        let with = |name: &str, value: Value| {
            let mut data = within.clone();
            data[name] = value;
            data
        };
        let of_item = json!({"output_index": index, "item": item});
        let mut events = Vec::new();
        match change {
            Change::Opened => {
                events.push(("output_item.added".into(), of_item));
                events
                    .extend(has_part.then(|| {
                        ("content_part.added".into(), with("part", part(block, "", &[])))
                    }));
            }
            Change::Grew(text) => {
                let mut data = with("delta", text.into());
                let logprobs = std::mem::take(&mut self.pending_logprobs);
                if is_text {
                    data["logprobs"] = logprobs.clone().into();
                    self.logprobs.entry(index).or_default().extend(logprobs);
                }
                events.push((format!("{stream}.delta"), data));
            }
            Change::Closed => {
                let mut data = with(field, block.text.as_str().into());
                match &block.kind {
                    Kind::Text => data["logprobs"] = item["content"][0]["logprobs"].clone(),
                    Kind::Call(tool) => data["name"] = tool.name.as_str().into(),
                    Kind::Reasoning => {}
                }
                events.push((format!("{stream}.done"), data));
                events.extend(has_part.then(|| {
                    ("content_part.done".into(), with("part", item["content"][0].clone()))
                }));
                events.push(("output_item.done".into(), of_item));
            }
        }
        events.into_iter().map(|(name, data): (String, _)| self.frame(&name, data)).collect()
    }

    /// The item at `index`: empty as it begins, or whole.
    fn item(&self, index: usize, is_done: bool) -> Value {
        let block = &self.blocks.all[index];
        let is_last = index + 1 == self.blocks.all.len();
        let status = match block.kind {
            _ if !is_done => "in_progress",
            Kind::Call(_) => "completed",
            _ if self.is_cut_off && is_last => "incomplete",
            _ => "completed",
        };
        let logprobs = self.logprobs.get(&index).map_or(&[][..], Vec::as_slice);
        let content = || Vec::from_iter(is_done.then(|| part(block, &block.text, logprobs)));
        let (prefix, mut item) = match &block.kind {
            Kind::Reasoning => {
                ("rs", json!({"type": "reasoning", "summary": [], "content": content()}))
            }
            Kind::Text => {
                ("msg", json!({"type": "message", "role": "assistant", "content": content()}))
            }
            Kind::Call(tool) => {
                let (prefix, kind) = if tool.kind == ToolKind::Custom {
                    ("ctc", "custom_tool_call")
                } else {
                    ("fc", "function_call")
                };
                let (_, field) = names_for(&block.kind);
                let mut call = json!({"type": kind, "call_id": format!("call_{}", block.id), "name": tool.name,
                    field: if is_done { &block.text } else { "" }});
                if let Some(namespace) = &tool.namespace {
                    call["namespace"] = namespace.as_str().into();
                }
                (prefix, call)
            }
        };
        item["id"] = format!("{prefix}_{}", block.id).into();
        item["status"] = status.into();
        item
    }

    fn finished(&mut self, usage: &Usage) -> Value {
        let output: Value =
            (0..self.blocks.all.len()).map(|index| self.item(index, true)).collect();
        let mut response = self.response.take();
        response["output"] = output;
        response["usage"] = json!({
            "input_tokens": usage.prompt, "output_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        });
        if self.is_cut_off {
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            response["status"] = "completed".into();
            response["completed_at"] = now().into();
        }
        response
    }
}

impl Protocol for ResponseEvents {
    fn take(&mut self, _: usize, event: Event, _: &Usage) -> Vec<Frame> {
        let changes = match event {
            Event::Accepted => {
                return vec![
                    self.frame("created", json!({"response": self.response})),
                    self.keep_alive(),
                ];
            }
            Event::Token(token) => {
                self.pending_logprobs
                    .extend(self.model.as_ref().map(|model| describe_token(model, &token, false)));
                Vec::new()
            }
            Event::Part(part) => self.blocks.take(part, &self.tools),
            Event::Done(completion) => {
                self.is_cut_off = completion.finish_reason == FinishReason::Length;
                Vec::from_iter(self.blocks.close())
            }
            _ => Vec::new(),
        };
        changes.into_iter().flat_map(|change| self.frames(change)).collect()
    }

    fn keep_alive(&mut self) -> Frame {
        self.frame("in_progress", json!({"response": self.response}))
    }

    fn close(mut self, outcome: Result<&Usage, &ApiError>) -> Vec<Frame> {
        let response = match outcome {
            Ok(usage) => self.finished(usage),
            Err(error) => {
                let mut response = self.response.take();
                response["status"] = "failed".into();
                response["error"] =
                    json!({"code": "server_error", "message": error.body()["error"]["message"]});
                response
            }
        };
        let status = response["status"].as_str().unwrap_or_default();
        vec![self.frame(status, json!({"response": response}))]
    }

    fn whole(mut self, usage: &Usage) -> Written {
        write(&self.finished(usage))
    }
}

/// What the events of a block's text are called, and the field that holds all of it.
fn names_for(kind: &Kind) -> (&'static str, &'static str) {
    match kind {
        Kind::Reasoning => ("reasoning_text", "text"),
        Kind::Text => ("output_text", "text"),
        Kind::Call(tool) if tool.kind == ToolKind::Custom => ("custom_tool_call_input", "input"),
        Kind::Call(_) => ("function_call_arguments", "arguments"),
    }
}

fn part(block: &Block, text: &str, logprobs: &[Value]) -> Value {
    match block.kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}),
    }
}
