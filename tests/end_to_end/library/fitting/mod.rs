//! Conversations that agents send, with templates that would fail on them or drop a part.

mod continuing;
mod for_tools;
pub mod growing;
pub mod random;
mod spellings;
mod templates;
pub mod tools;
mod turns;
mod unreadable;

use mlxcel::{Chat, EncodedPrompt, Loader, Message, Result, Tokenizer};
use serde_json::{Value, json};

use crate::support::*;

pub fn tokenizer(name: &str) -> Tokenizer {
    Loader::new(checkpoint(name)).load_tokenizer().unwrap()
}

pub fn chat(template: &str, messages: Value) -> Chat {
    let mut chat = Chat::new(serde_json::from_value::<Vec<Message>>(messages).unwrap());
    chat.template = Some(template.into());
    chat
}

fn encode(model: &str, chat: Chat) -> Result<EncodedPrompt> {
    tokenizer(model).encode(&chat.into())
}

fn render(template: &str, messages: Value) -> String {
    encode("llama", chat(template, messages)).unwrap().text
}

fn render_with_tools(template: &str, messages: Value) -> String {
    let mut chat = chat(template, messages);
    chat.tools = Some(vec![json!({"type": "function", "function": {"name": "f"}})]);
    encode("llama", chat).unwrap().text
}

pub fn says(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

pub fn call(id: &str, name: &str, arguments: impl Into<Value>) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments.into()}})
}

pub fn calls(text: &str, calls: impl IntoIterator<Item = Value>) -> Value {
    json!({"role": "assistant", "content": text, "tool_calls": Value::from_iter(calls)})
}

pub fn result(id: &str, content: impl Into<Value>) -> Value {
    json!({"role": "tool", "tool_call_id": id, "content": content.into()})
}

fn texts(texts: &[&str]) -> Value {
    texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
}

fn base64_of(image: &str) -> String {
    use base64::Engine;
    base64::engine::general_purpose::STANDARD.encode(std::fs::read(checkpoint(image)).unwrap())
}
