//! One answer of a chat completion.

use std::sync::Arc;

use mlxcel::{Answer, Event, Tokenizer};
use serde::Serialize;
use serde_json::{Value, json};

use super::choice::{Choice, Logprobs, finish_reason};
use super::rollout::{PromptFields, Rollout, RolloutParams};
use crate::reply::{Block, BlockChange, BlockKind, Blocks, RawJson, describe_token, to_raw_json};
use crate::request::{DeclaredTool, ToolKind, Tools};

/// Mistral's templates insist on this many letters and digits in a call's id.
const ID_LENGTH: usize = 9;

/// What the answers of a request share.
pub(super) struct ChatStyle {
    pub tokenizer: Arc<Tokenizer>,
    pub tools: Tools,
    pub shows_reasoning: bool,
    pub has_logprobs: bool,
    pub is_streamed: bool,
    pub rollout_params: RolloutParams,
}

pub(super) struct ChatChoice {
    index: usize,
    style: Arc<ChatStyle>,
    blocks: Blocks,
    calls_begun: usize,
    rollout: Rollout,
    /// The log-probabilities that are not sent yet.
    logprobs: Vec<RawJson>,
}

#[derive(Serialize)]
struct Entry {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Value>,
    logprobs: Option<Logprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    finish_reason: Option<&'static str>,
}

impl ChatChoice {
    pub fn new(index: usize, style: Arc<ChatStyle>, answer: &Answer) -> Self {
        let rollout = Rollout::new(&style.tokenizer, style.rollout_params, answer);
        Self {
            index,
            style,
            blocks: Blocks::default(),
            calls_begun: 0,
            rollout,
            logprobs: Vec::new(),
        }
    }

    fn delta(&mut self, (index, change): (usize, BlockChange)) -> Option<Value> {
        let block = &self.blocks.all[index];
        let mut call = match (&block.kind, change) {
            (BlockKind::Text, BlockChange::Grew(text)) => return Some(json!({"content": text})),
            (BlockKind::Reasoning, BlockChange::Grew(text)) if self.style.shows_reasoning => {
                return Some(json!({"reasoning_content": text}));
            }
            (BlockKind::Call(tool), BlockChange::Opened) => {
                self.calls_begun += 1;
                describe_call(block, tool, "")
            }
            (BlockKind::Call(tool), BlockChange::Grew(text)) => {
                let [kind, field] = names_for(tool);
                json!({kind: {field: text}})
            }
            _ => return None,
        };
        if self.style.tools.are_functions {
            return Some(json!({"function_call": call["function"].take()}));
        }
        call["index"] = (self.calls_begun - 1).into();
        Some(json!({"tool_calls": [call]}))
    }

    /// A chunk, with the log-probabilities of the tokens since the previous chunk.
    fn chunk(&mut self, delta: Value, finish_reason: Option<&'static str>) -> Option<RawJson> {
        if !self.style.is_streamed {
            return None;
        }
        let content = std::mem::take(&mut self.logprobs);
        let logprobs = (!content.is_empty()).then_some(Logprobs { content });
        let index = self.index;
        let token_ids = self.rollout.take_token_ids();
        Some(to_raw_json(&Entry {
            index,
            delta: Some(delta),
            message: None,
            logprobs,
            token_ids,
            finish_reason,
        }))
    }

    fn finish_reason(&self, plain: &'static str) -> &'static str {
        match plain {
            "stop" if self.blocks.has_calls() && self.style.tools.are_functions => "function_call",
            "stop" if self.blocks.has_calls() => "tool_calls",
            plain => plain,
        }
    }
}

/// The JSON keys for a call of `tool`, and for its arguments.
fn names_for(tool: &DeclaredTool) -> [&'static str; 2] {
    if tool.kind == ToolKind::Custom { ["custom", "input"] } else { ["function", "arguments"] }
}

fn describe_call(block: &Block, tool: &DeclaredTool, text: &str) -> Value {
    let [kind, field] = names_for(tool);
    json!({"id": block.id[..ID_LENGTH], "type": kind, kind: {"name": tool.name, field: text}})
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn take(&mut self, event: Event) -> Vec<RawJson> {
        self.rollout.note(&event);
        match event {
            Event::Accepted => {
                Vec::from_iter(self.chunk(json!({"role": "assistant", "content": ""}), None))
            }
            Event::Token(token) if self.style.has_logprobs => {
                let ChatStyle { tokenizer, rollout_params, .. } = &*self.style;
                self.logprobs.push(describe_token(tokenizer, &token, rollout_params.tokens_as_ids));
                Vec::new()
            }
            Event::Part(part) => {
                let changes = self.blocks.take(part, &self.style.tools);
                let chunk = |change| {
                    let delta = self.delta(change)?;
                    self.chunk(delta, None)
                };
                changes.into_iter().filter_map(chunk).collect()
            }
            Event::Done(completion) => {
                let reason = self.finish_reason(finish_reason(&completion));
                Vec::from_iter(self.chunk(json!({}), Some(reason)))
            }
            _ => Vec::new(),
        }
    }

    fn take_shared(&mut self) -> PromptFields {
        self.rollout.take_prompt()
    }

    fn whole(mut self, finish_reason: &'static str) -> RawJson {
        let mut content = String::new();
        let mut reasoning = String::new();
        let mut calls = Vec::new();
        for block in &self.blocks.all {
            match &block.kind {
                BlockKind::Text => content += &block.text,
                BlockKind::Reasoning => reasoning += &block.text,
                BlockKind::Call(tool) => calls.push(describe_call(block, tool, &block.text)),
            }
        }
        let has_content = !content.is_empty() || calls.is_empty();
        let mut message = json!({"role": "assistant", "content": has_content.then_some(content), "refusal": null});
        if self.style.shows_reasoning && !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        match calls.first_mut() {
            Some(call) if self.style.tools.are_functions => {
                message["function_call"] = call["function"].take()
            }
            Some(_) => message["tool_calls"] = calls.into(),
            None => {}
        }
        let finish_reason = Some(self.finish_reason(finish_reason));
        let logprobs = self.style.has_logprobs.then_some(Logprobs { content: self.logprobs });
        to_raw_json(&Entry {
            index: self.index,
            delta: None,
            message: Some(message),
            token_ids: self.rollout.take_token_ids(),
            logprobs,
            finish_reason,
        })
    }
}
