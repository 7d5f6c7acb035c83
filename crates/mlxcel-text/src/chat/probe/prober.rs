//! The small conversations that a template is probed with.

use serde_json::{Map, Value, json};

use crate::chat::Chat;
use crate::chat::message::{Message, Role};
use crate::chat::template::{Form, Renderer};

/// Texts that no template writes itself.
pub(crate) const QUESTION: &str = "probe0question";
pub(crate) const ANSWER: &str = "probe0answer";
pub(crate) const TOOL: &str = "probe0tool";
pub(crate) const ARGUMENT: &str = "probe0argument";
pub(crate) const RESULT: &str = "probe0result";
pub(crate) const THOUGHT: &str = "probe0thought";
pub(crate) const FIRST: &str = "probe0first";
pub(crate) const SECOND: &str = "probe0second";
/// Of the kind that the strictest templates take.
pub(crate) const ID: &str = "abcdefghi";
pub(crate) const OTHER_ID: &str = "jklmnopqr";

#[derive(Clone, Copy)]
pub(crate) struct Prober<'a> {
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
pub(crate) fn has_in_order(mut rendered: &str, texts: &[&str]) -> bool {
    texts.iter().all(|text| rendered.split_once(text).map(|(_, rest)| rendered = rest).is_some())
}

/// Whether `rendered` has `word` as Python or JSON would print it, as a sign of a printed list.
pub(crate) fn quotes(rendered: &str, word: &str) -> bool {
    rendered.contains(&format!("'{word}'")) || rendered.contains(&format!("\"{word}\""))
}

fn tool() -> Value {
    let property = json!({"type": "string", "description": "a"});
    let parameters = json!({"type": "object", "properties": {"a": property}, "required": ["a"]});
    json!({"type": "function", "function": {"name": TOOL, "description": "a", "parameters": parameters}})
}

pub(crate) fn question() -> Message {
    Message::user(QUESTION)
}

pub(crate) fn answer() -> Message {
    Message::assistant(ANSWER)
}

pub(crate) fn call(id: &str, name: &str, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

pub(crate) fn calling(text: &str, calls: impl IntoIterator<Item = Value>) -> Message {
    let mut message = Message::assistant(text);
    message.fields.insert("tool_calls".into(), calls.into_iter().collect());
    message
}

pub(crate) fn result(id: &str, text: &str) -> Message {
    let mut message = Message::new(Role::Tool, text.into());
    message.fields.insert("tool_call_id".into(), id.into());
    message.fields.insert("name".into(), TOOL.into());
    message
}
