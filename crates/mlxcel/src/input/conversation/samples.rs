//! The small conversations that a template is probed with.

use serde_json::{Map, Value, json};

use super::variables::{Form, Renderer};
use crate::input::message::Role;
use crate::{Chat, Message};

/// Texts that no template writes itself.
pub(super) const QUESTION: &str = "probe0question";
pub(super) const ANSWER: &str = "probe0answer";
pub(super) const TOOL: &str = "probe0tool";
pub(super) const ARGUMENT: &str = "probe0argument";
pub(super) const RESULT: &str = "probe0result";
pub(super) const THOUGHT: &str = "probe0thought";
pub(super) const FIRST: &str = "probe0first";
pub(super) const SECOND: &str = "probe0second";
/// Of the kind that the strictest templates take.
pub(super) const ID: &str = "abcdefghi";
pub(super) const OTHER_ID: &str = "jklmnopqr";

#[derive(Clone, Copy)]
pub(super) struct Prober<'a> {
    pub renderer: Renderer<'a>,
    pub form: &'a Form,
    pub variables: &'a Map<String, Value>,
    pub offers_tool: bool,
}

impl Prober<'_> {
    pub fn with_tool(self, offers_tool: bool) -> Self {
        Self { offers_tool, ..self }
    }

    pub fn chat(self, messages: impl IntoIterator<Item = Message>) -> Chat {
        Chat {
            tools: (self.offers_tool || self.renderer.is_for_tools).then(|| vec![tool()]),
            variables: self.variables.clone(),
            ..Chat::new(messages)
        }
    }

    /// Empty if the template fails. The assistant's turn is opened unless it has just spoken.
    pub fn render(self, messages: impl IntoIterator<Item = Message>) -> String {
        let mut chat = self.chat(messages);
        if chat.messages.last().is_some_and(|last| last.role == Role::Assistant) {
            chat.variables.insert("add_generation_prompt".into(), false.into());
        }
        self.renderer.render(&chat, self.form).unwrap_or_default()
    }

    pub fn shows(self, messages: impl IntoIterator<Item = Message>, texts: &[&str]) -> bool {
        let rendered = self.render(messages);
        texts.iter().all(|text| rendered.contains(text))
    }
}

/// Whether `rendered` has each of `texts` behind the one before it.
pub(super) fn has_in_order(mut rendered: &str, texts: &[&str]) -> bool {
    texts.iter().all(|text| rendered.split_once(text).map(|(_, rest)| rendered = rest).is_some())
}

/// Whether `rendered` has `word` as Python or JSON would print it, as a sign of a printed list.
pub(super) fn quotes(rendered: &str, word: &str) -> bool {
    rendered.contains(&format!("'{word}'")) || rendered.contains(&format!("\"{word}\""))
}

fn tool() -> Value {
    let property = json!({"type": "string", "description": "a"});
    let parameters = json!({"type": "object", "properties": {"a": property}, "required": ["a"]});
    json!({"type": "function", "function": {"name": TOOL, "description": "a", "parameters": parameters}})
}

pub(super) fn question() -> Message {
    Message::user(QUESTION)
}

pub(super) fn answer() -> Message {
    Message::assistant(ANSWER)
}

pub(super) fn call(id: &str, name: &str, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

pub(super) fn calling(text: &str, calls: impl IntoIterator<Item = Value>) -> Message {
    let mut message = Message::assistant(text);
    message.fields.insert("tool_calls".into(), calls.into_iter().collect());
    message
}

pub(super) fn result(id: &str, text: &str) -> Message {
    let mut message = Message::new(Role::Tool, text.into());
    message.fields.insert("tool_call_id".into(), id.into());
    message.fields.insert("name".into(), TOOL.into());
    message
}
