//! An answer as Anthropic's message, whole or in events.

use mlxcel::{Completion, Event, FinishReason};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::signature::sign;
use crate::error::ApiError;
use crate::reply::{
    Block, BlockChange, BlockKind, Blocks, Frame, JsonObject, Protocol, RawJson, Usage,
    named_frame, to_raw_json,
};
use crate::request::Tools;
use crate::stamps::random_id;

pub(super) struct MessageEvents {
    id: String,
    model: String,
    tools: Tools,
    max_tokens: usize,
    shows_reasoning: bool,
    blocks: Blocks,
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
}

impl MessageEvents {
    pub fn new(model: &str, tools: Tools, max_tokens: usize, shows_reasoning: bool) -> Self {
        Self {
            id: format!("msg_{}", random_id(24)),
            model: model.into(),
            tools,
            max_tokens,
            shows_reasoning,
            blocks: Blocks::default(),
            stop_reason: None,
            stop_sequence: None,
        }
    }

    /// The message without its content.
    fn message(&self, usage: &Usage) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": [],
            "stop_reason": self.stop_reason, "stop_sequence": self.stop_sequence,
            "usage": describe_usage(usage),
        })
    }

    fn event(&self, (index, change): (usize, BlockChange)) -> Vec<Value> {
        let block = &self.blocks.all[index];
        let delta =
            |delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
        let stop = json!({"type": "content_block_stop", "index": index});
        match (change, &block.kind) {
            (BlockChange::Opened, _) => {
                vec![
                    json!({"type": "content_block_start", "index": index, "content_block": empty(block)}),
                ]
            }
            (BlockChange::Grew(text), BlockKind::Text) => {
                vec![delta(json!({"type": "text_delta", "text": text}))]
            }
            (BlockChange::Grew(_), BlockKind::Reasoning) if !self.shows_reasoning => Vec::new(),
            (BlockChange::Grew(text), BlockKind::Reasoning) => {
                vec![delta(json!({"type": "thinking_delta", "thinking": text}))]
            }
            (BlockChange::Grew(json), BlockKind::Call(_)) => {
                vec![delta(json!({"type": "input_json_delta", "partial_json": json}))]
            }
            (BlockChange::Closed, BlockKind::Reasoning) => {
                vec![
                    delta(json!({"type": "signature_delta", "signature": self.signature(block)})),
                    stop,
                ]
            }
            (BlockChange::Closed, _) => vec![stop],
        }
    }

    fn signature(&self, block: &Block) -> String {
        sign(if self.shows_reasoning { "" } else { &block.text })
    }

    fn whole_block(&self, block: &Block) -> RawJson {
        let mut described = empty(block);
        match &block.kind {
            BlockKind::Text => described["text"] = block.text.as_str().into(),
            BlockKind::Reasoning => {
                described["thinking"] = if self.shows_reasoning { &block.text } else { "" }.into();
                described["signature"] = self.signature(block).into();
            }
            // As text, so that numbers keep their digits.
            BlockKind::Call(_) => {
                let input = RawValue::from_string(block.text.clone())
                    .expect("a whole call's arguments are JSON");
                return to_raw_json(&JsonObject::of(described).with("input", input));
            }
        }
        to_raw_json(&described)
    }

    fn stop(&mut self, completion: Completion) {
        self.stop_reason = Some(match completion.finish_reason {
            FinishReason::Length if completion.token_ids.len() < self.max_tokens => {
                "model_context_window_exceeded"
            }
            FinishReason::Length => "max_tokens",
            _ if self.blocks.has_calls() => "tool_use",
            _ if completion.stop_string.is_some() => "stop_sequence",
            _ => "end_turn",
        });
        self.stop_sequence =
            completion.stop_string.filter(|_| self.stop_reason == Some("stop_sequence"));
    }
}

impl Protocol for MessageEvents {
    fn take(&mut self, _: usize, event: Event, usage: &Usage) -> Vec<Frame> {
        let changes = match event {
            Event::Accepted => {
                return vec![named_frame(
                    &json!({"type": "message_start", "message": self.message(usage)}),
                )];
            }
            Event::Part(part) => self.blocks.take(part, &self.tools),
            Event::Done(completion) => {
                self.stop(completion);
                Vec::from_iter(self.blocks.close())
            }
            _ => Vec::new(),
        };
        changes
            .into_iter()
            .flat_map(|change| self.event(change))
            .map(|data| named_frame(&data))
            .collect()
    }

    fn keep_alive(&mut self) -> Frame {
        named_frame(&json!({"type": "ping"}))
    }

    fn close(self, outcome: Result<&Usage, &ApiError>) -> Vec<Frame> {
        let events = match outcome {
            Ok(usage) => {
                let delta =
                    json!({"stop_reason": self.stop_reason, "stop_sequence": self.stop_sequence});
                vec![
                    json!({"type": "message_delta", "delta": delta, "usage": describe_usage(usage)}),
                    json!({"type": "message_stop"}),
                ]
            }
            Err(error) => vec![error.anthropic_body()],
        };
        events.iter().map(named_frame).collect()
    }

    fn whole(self, usage: &Usage) -> RawJson {
        let content = Vec::from_iter(self.blocks.all.iter().map(|block| self.whole_block(block)));
        to_raw_json(&JsonObject::of(self.message(usage)).with("content", content))
    }
}

fn empty(block: &Block) -> Value {
    match &block.kind {
        BlockKind::Text => json!({"type": "text", "text": ""}),
        BlockKind::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
        BlockKind::Call(tool) => {
            json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": tool.name, "input": {}})
        }
    }
}

/// Anthropic's `input_tokens` leave out those from the cache.
fn describe_usage(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached, "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0, "output_tokens": usage.generated,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    })
}
