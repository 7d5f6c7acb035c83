//! An answer as a response's output items, whole or in events.

use std::collections::HashMap;
use std::sync::Arc;

use mlxcel::{Event, FinishReason, Tokenizer};
use serde_json::json;

use super::tools::describe_call;
use crate::error::ApiError;
use crate::reply::{
    BlockChange, BlockKind, Blocks, Frame, JsonObject, Protocol, RawJson, Usage, describe_token,
    to_raw_json,
};
use crate::request::{ToolKind, Tools};
use crate::stamps::now;

pub(super) struct ResponseEvents {
    /// The response as it is while in progress.
    response: JsonObject,
    tools: Tools,
    is_streamed: bool,
    blocks: Blocks,
    is_cut_off: bool,
    sequence_number: usize,
    /// `None` unless log-probabilities were asked for.
    tokenizer: Option<Arc<Tokenizer>>,
    /// The log-probabilities of the tokens since the last piece of text.
    pending_logprobs: Vec<RawJson>,
    /// The log-probabilities of each text block, by its index.
    logprobs: HashMap<usize, Vec<RawJson>>,
}

impl ResponseEvents {
    pub fn new(
        response: JsonObject,
        tools: Tools,
        is_streamed: bool,
        tokenizer: Option<Arc<Tokenizer>>,
    ) -> Self {
        Self {
            response,
            tools,
            is_streamed,
            blocks: Blocks::default(),
            is_cut_off: false,
            sequence_number: 0,
            tokenizer,
            pending_logprobs: Vec::new(),
            logprobs: HashMap::new(),
        }
    }

    fn frame(&mut self, name: &str, data: JsonObject) -> Frame {
        let name = format!("response.{name}");
        // With log-probabilities an event has megabytes, so each copy is freed before the next is made.
        let data =
            to_raw_json(&data.with("type", &name).with("sequence_number", self.sequence_number));
        self.sequence_number += 1;
        Frame::default().event(name).data(data.get())
    }

    fn frame_with(&mut self, name: &str, response: JsonObject) -> Frame {
        self.frame(name, JsonObject::of(json!({})).with("response", response))
    }

    fn frames(&mut self, (index, change): (usize, BlockChange)) -> Vec<Frame> {
        let is_text = matches!(self.blocks.all[index].kind, BlockKind::Text);
        let earlier = self.logprobs_of(index).len();
        if let BlockChange::Grew(_) = change {
            let logprobs = std::mem::take(&mut self.pending_logprobs);
            if is_text {
                self.logprobs.entry(index).or_default().extend(logprobs);
            }
        }
        if !self.is_streamed {
            return Vec::new();
        }
        let events = self.events(index, change, earlier);
        events.into_iter().map(|(name, data)| self.frame(&name, data)).collect()
    }

    /// The events for `change`, each with its name. `earlier` is how many log-probabilities the block
    /// had before it.
    fn events(
        &self,
        index: usize,
        change: BlockChange,
        earlier: usize,
    ) -> Vec<(String, JsonObject)> {
        let block = &self.blocks.all[index];
        let has_part = !matches!(block.kind, BlockKind::Call(_));
        let mut within =
            JsonObject::of(json!({"item_id": self.item_id(index), "output_index": index}));
        if has_part {
            within = within.with("content_index", 0);
        }
        let of_item = |name: &str, is_done| {
            let data = JsonObject::of(json!({"output_index": index}));
            (format!("output_item.{name}"), data.with("item", self.item(index, is_done)))
        };
        let of_part = |name: &str, is_done| {
            let data = || within.clone().with("part", self.part(index, is_done));
            has_part.then(|| (format!("content_part.{name}"), data()))
        };
        let with_logprobs = |data: JsonObject, first: usize| match block.kind {
            BlockKind::Text => data.with("logprobs", &self.logprobs_of(index)[first..]),
            _ => data,
        };
        let names = stream_of(&block.kind);
        match change {
            BlockChange::Opened => {
                [of_item("added", false)].into_iter().chain(of_part("added", false)).collect()
            }
            BlockChange::Grew(text) => Vec::from_iter(names.map(|(stream, _)| {
                let data = within.clone().with("delta", text);
                (format!("{stream}.delta"), with_logprobs(data, earlier))
            })),
            BlockChange::Closed => {
                let whole = names.map(|(stream, field)| {
                    let mut data = with_logprobs(within.clone().with(field, &block.text), 0);
                    if let BlockKind::Call(tool) = &block.kind {
                        data = data.with("name", &tool.name);
                    }
                    (format!("{stream}.done"), data)
                });
                whole
                    .into_iter()
                    .chain(of_part("done", true))
                    .chain([of_item("done", true)])
                    .collect()
            }
        }
    }

    fn logprobs_of(&self, index: usize) -> &[RawJson] {
        self.logprobs.get(&index).map_or(&[], Vec::as_slice)
    }

    fn item_id(&self, index: usize) -> String {
        let block = &self.blocks.all[index];
        let prefix = match &block.kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Text => "msg",
            BlockKind::Call(tool) => match tool.kind {
                ToolKind::Function => "fc",
                ToolKind::Custom => "ctc",
                ToolKind::Search => "tsc",
                ToolKind::Patch => "apc",
            },
        };
        format!("{prefix}_{}", block.id)
    }

    /// The item at `index`: empty as it begins, or whole.
    fn item(&self, index: usize, is_done: bool) -> JsonObject {
        let block = &self.blocks.all[index];
        let is_last = index + 1 == self.blocks.all.len();
        let status = match block.kind {
            _ if !is_done => "in_progress",
            BlockKind::Reasoning | BlockKind::Text if self.is_cut_off && is_last => "incomplete",
            _ => "completed",
        };
        let with_content = |item| {
            JsonObject::of(item)
                .with("content", Vec::from_iter(is_done.then(|| self.part(index, true))))
        };
        let item = match &block.kind {
            BlockKind::Reasoning => with_content(json!({"type": "reasoning", "summary": []})),
            BlockKind::Text => with_content(json!({"type": "message", "role": "assistant"})),
            BlockKind::Call(tool) => describe_call(tool, &block.text, is_done)
                .with("call_id", format!("call_{}", block.id)),
        };
        item.with("id", self.item_id(index)).with("status", status)
    }

    /// The one part of a text or of reasoning: empty as it begins, or whole.
    fn part(&self, index: usize, is_done: bool) -> JsonObject {
        let block = &self.blocks.all[index];
        let text = if is_done { block.text.as_str() } else { "" };
        match block.kind {
            BlockKind::Reasoning => JsonObject::of(json!({"type": "reasoning_text", "text": text})),
            _ => JsonObject::of(json!({"type": "output_text", "text": text, "annotations": []}))
                .with("logprobs", if is_done { self.logprobs_of(index) } else { &[] }),
        }
    }

    /// The whole response, and its status.
    fn finished(&self, usage: &Usage) -> (JsonObject, &'static str) {
        let output = Vec::from_iter((0..self.blocks.all.len()).map(|index| self.item(index, true)));
        let usage = json!({
            "input_tokens": usage.prompt, "output_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        });
        let response = self.response.clone().with("output", output).with("usage", usage);
        let (response, status) = if self.is_cut_off {
            let details = json!({"reason": "max_output_tokens"});
            (response.with("incomplete_details", details), "incomplete")
        } else {
            (response.with("completed_at", now()), "completed")
        };
        (response.with("status", status), status)
    }
}

impl Protocol for ResponseEvents {
    fn take(&mut self, _: usize, event: Event, _: &Usage) -> Vec<Frame> {
        let changes = match event {
            Event::Accepted if self.is_streamed => {
                return vec![self.frame_with("created", self.response.clone()), self.keep_alive()];
            }
            Event::Token(token) => {
                let describe = |tokenizer| describe_token(tokenizer, &token, false);
                self.pending_logprobs.extend(self.tokenizer.as_deref().map(describe));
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
        self.frame_with("in_progress", self.response.clone())
    }

    fn close(mut self, outcome: Result<&Usage, &ApiError>) -> Vec<Frame> {
        let (response, status) = match outcome {
            Ok(usage) => self.finished(usage),
            Err(error) => {
                let error = json!({"code": "server_error", "message": error.to_string()});
                (self.response.clone().with("status", "failed").with("error", error), "failed")
            }
        };
        self.logprobs.clear();
        vec![self.frame_with(status, response)]
    }

    fn whole(self, usage: &Usage) -> RawJson {
        to_raw_json(&self.finished(usage).0)
    }
}

/// What the events of a block's text are called, and the field that holds all of it. The calls of
/// built-in tools have none.
fn stream_of(kind: &BlockKind) -> Option<(&'static str, &'static str)> {
    match kind {
        BlockKind::Reasoning => Some(("reasoning_text", "text")),
        BlockKind::Text => Some(("output_text", "text")),
        BlockKind::Call(tool) => match tool.kind {
            ToolKind::Function => Some(("function_call_arguments", "arguments")),
            ToolKind::Custom => Some(("custom_tool_call_input", "input")),
            ToolKind::Search | ToolKind::Patch => None,
        },
    }
}
