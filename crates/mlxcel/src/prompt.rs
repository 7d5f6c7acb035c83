//! What a model can be asked.

use mlxcel_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The input of a generation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// A conversation, which the model's chat template turns into text.
    Chat(Chat),
    /// Text to continue. The tokenizer adds its start token, unless the text begins with one.
    Text(String),
    /// Token ids, taken as they are.
    Tokens(Vec<u32>),
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat)
    }
}

/// A conversation in which the assistant speaks next.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// JSON schemas of the tools that the model may call.
    pub tools: Option<Vec<Value>>,
    /// A Jinja template to use in place of the model's.
    pub template: Option<String>,
    /// More variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// A conversation of `messages`, without tools.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: messages.into_iter().collect(), ..Self::default() }
    }
}

/// One turn of a conversation. As JSON it is an object with a `role`; the template sees all its fields.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct Message(Map<String, Value>);

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content.into())
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content.into())
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content.into())
    }

    /// Who speaks.
    pub fn role(&self) -> &str {
        self.0["role"].as_str().unwrap_or_default()
    }

    fn new(role: &str, content: String) -> Self {
        Self(Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]))
    }

    /// The message with a list of parts joined into the one string that text templates expect.
    pub(crate) fn as_text(&self) -> Result<Value> {
        let mut fields = self.0.clone();
        if let Some(Value::Array(parts)) = fields.get("content") {
            let text =
                parts.iter().map(|part| match (part["type"].as_str(), part["text"].as_str()) {
                    (Some("text"), Some(text)) => Ok(text),
                    (Some("text") | None, _) => Err(Error::input(
                        r#"a part of a message must look like {"type": "text", "text": "…"}"#,
                    )),
                    (Some(kind), _) => Err(Error::input(format!(
                        "a message has a part of type `{kind}`, but this model reads only text"
                    ))),
                });
            fields["content"] = text.collect::<Result<String>>()?.into();
        }
        Ok(fields.into())
    }
}

impl TryFrom<Map<String, Value>> for Message {
    type Error = Error;

    fn try_from(fields: Map<String, Value>) -> Result<Self> {
        if !fields.get("role").is_some_and(Value::is_string) {
            return Err(Error::input("a message needs a `role` that is a string"));
        }
        match fields.get("content") {
            Some(Value::String(_) | Value::Array(_)) => Ok(Self(fields)),
            None | Some(Value::Null) if fields.contains_key("tool_calls") => Ok(Self(fields)),
            _ => {
                Err(Error::input("a message needs a `content` that is a string or a list of parts"))
            }
        }
    }
}
