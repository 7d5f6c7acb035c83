//! Gathers messages for the APIs that send a conversation as blocks or items.

use std::collections::HashSet;

use mlxcel::{GenerateOptions, Message};
use serde_json::{Map, Value, json};

use super::conversation::message;
use super::tools::Tools;
use crate::error::Result;

#[derive(Default)]
pub(crate) struct MessageBuilder {
    /// Names the part of the request that is being parsed, such as `messages[2]`, in errors.
    pub place: String,
    pub removed: RemovedTools,
    messages: Vec<Message>,
    turn: Turn,
}

/// What the assistant has said since anyone else spoke.
#[derive(Default)]
struct Turn {
    thoughts: Vec<String>,
    parts: Vec<Value>,
    calls: Vec<Value>,
}

/// The names of the tools that a conversation has taken away from the model.
#[derive(Default)]
pub(crate) struct RemovedTools(HashSet<String>);

/// A text part, with any `cache_control` that `block` has.
pub(crate) fn text_part(text: impl Into<Value>, block: &Value) -> Value {
    json!({"type": "text", "text": text.into(), "cache_control": block["cache_control"]})
}

impl MessageBuilder {
    pub fn add_reasoning(&mut self, thought: &str) {
        self.turn.thoughts.extend((!thought.is_empty()).then(|| thought.into()));
    }

    pub fn add_text(&mut self, parts: Vec<Value>) {
        self.turn.parts.extend(parts);
    }

    /// Adds a tool call to the assistant's turn. `mark` is the call's `cache_control`.
    pub fn add_call(&mut self, id: &Value, name: &str, arguments: Value, mark: &Value) {
        let function = json!({"name": name, "arguments": arguments});
        let call =
            json!({"id": id, "type": "function", "function": function, "cache_control": mark});
        self.turn.calls.push(call);
    }

    /// `fields` may have the `tool_call_id`, the `name` and the `cache_control` of the result.
    pub fn add_result(&mut self, content: Value, fields: Value) -> Result<()> {
        self.end_turn()?;
        self.push("tool".into(), content, fields)
    }

    /// Adds a message that is not the assistant's.
    pub fn add(&mut self, role: impl Into<Value>, parts: Vec<Value>) -> Result<()> {
        self.end_turn()?;
        self.push(role.into(), parts.into(), Value::Null)
    }

    pub fn end_turn(&mut self) -> Result<()> {
        let Turn { thoughts, parts, calls } = std::mem::take(&mut self.turn);
        if thoughts.is_empty() && parts.is_empty() && calls.is_empty() {
            return Ok(());
        }
        let reasoning = (!thoughts.is_empty()).then(|| thoughts.join("\n\n"));
        let fields = json!({"reasoning_content": reasoning, "tool_calls": calls});
        self.push("assistant".into(), parts.into(), fields)
    }

    pub fn finish(mut self) -> Result<(Vec<Message>, RemovedTools)> {
        self.end_turn()?;
        Ok((self.messages, self.removed))
    }

    fn push(&mut self, role: Value, content: Value, more: Value) -> Result<()> {
        let mut fields = Map::from_iter([("role".into(), role), ("content".into(), content)]);
        if let Value::Object(more) = more {
            fields.extend(more);
        }
        self.messages.push(message(fields, &self.place)?.in_paragraphs());
        Ok(())
    }
}

impl RemovedTools {
    /// Returns the part that tells the model that it has the tool `name`.
    pub fn restore(&mut self, name: &str) -> Value {
        self.0.remove(name);
        json!({"type": "tool_reference", "tool_name": name})
    }

    /// Returns the part that tells the model that the tool `name` is gone, unless it was already.
    pub fn remove(&mut self, name: &str) -> Option<Value> {
        self.0.insert(name.into()).then(|| json!({"type": "tool_removal", "tool_name": name}))
    }

    /// Keeps the model from calling the removed tools. Their definitions stay at the start of the
    /// prompt, so that the prefix cache still matches.
    pub fn forbid(&self, tools: &Tools, options: &mut GenerateOptions) {
        let all = || tools.names().map(|(name, _)| name);
        if all().any(|name| self.0.contains(name)) {
            let allowed =
                options.allowed_tools.get_or_insert_with(|| all().map(String::from).collect());
            allowed.retain(|name| !self.0.contains(name));
        }
    }
}
