//! The small conversations that a template is probed with.

use serde_json::{Map, Value, json};

use crate::chat::Chat;
use crate::chat::message::{Message, Role};
use crate::chat::template::{ChatTemplate, ContentForm};

/// Texts that no template writes by itself, so finding one in a rendering shows that its part was
/// shown.
pub(crate) const QUESTION: &str = "probe0question";
pub(crate) const ANSWER: &str = "probe0answer";
pub(crate) const TOOL: &str = "probe0tool";
pub(crate) const ARGUMENT: &str = "probe0argument";
pub(crate) const RESULT: &str = "probe0result";
pub(crate) const THOUGHT: &str = "probe0thought";
pub(crate) const FIRST: &str = "probe0first";
pub(crate) const SECOND: &str = "probe0second";
/// Call ids of the kind that the strictest templates accept.
pub(crate) const ID: &str = "abcdefghi";
pub(crate) const OTHER_ID: &str = "jklmnopqr";

/// Renders probe conversations with one template.
#[derive(Clone, Copy)]
pub(crate) struct Prober<'a> {
    pub template: ChatTemplate<'a>,
    pub form: &'a ContentForm,
    pub variables: &'a Map<String, Value>,
    pub offers_tool: bool,
}

impl Prober<'_> {
    pub fn with_tool(self, offers_tool: bool) -> Self {
        Self { offers_tool, ..self }
    }

    pub fn chat(self, messages: impl IntoIterator<Item = Message>) -> Chat {
        Chat {
            tools: (self.offers_tool || self.template.is_for_tools).then(|| vec![tool()]),
            variables: self.variables.clone(),
            ..Chat::new(messages)
        }
    }

    /// Renders `messages`, or returns an empty string if the template fails. The assistant's turn
    /// is opened unless the assistant spoke last.
    pub fn render(self, messages: impl IntoIterator<Item = Message>) -> String {
        let mut chat = self.chat(messages);
        if chat.messages.last().is_some_and(|last| last.role == Role::Assistant) {
            chat.variables.insert("add_generation_prompt".into(), false.into());
        }
        self.template.render(&chat, self.form).unwrap_or_default()
    }

    /// Whether the rendering of `messages` has all of `texts`.
    pub fn shows(self, messages: impl IntoIterator<Item = Message>, texts: &[&str]) -> bool {
        let rendered = self.render(messages);
        texts.iter().all(|text| rendered.contains(text))
    }
}

/// Whether `rendered` has all of `texts`, in their order.
pub(crate) fn has_in_order(mut rendered: &str, texts: &[&str]) -> bool {
    texts.iter().all(|text| rendered.split_once(text).map(|(_, rest)| rendered = rest).is_some())
}

/// Whether `rendered` has `word` in quotes, which is a sign that the template printed a list of
/// parts as it came.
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
