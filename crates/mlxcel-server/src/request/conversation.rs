//! A request's conversation, as the library takes it.

use mlxcel::{Chat, Message};
use serde_json::{Map, Value};

use super::fields::Fields;
use crate::error::{ApiError, Result};
use crate::state::Server;

/// `fields` are those of a message of OpenAI's chat API. Errors call it `place`.
pub(crate) fn message(mut fields: Map<String, Value>, place: &str) -> Result<Message> {
    // In OpenAI's API, a null is the same as no field.
    fields.retain(|_, value| !value.is_null());
    Message::try_from(fields)
        .map_err(|error| ApiError::invalid(place, format!("is wrong: {error}")))
}

/// A message's content from its parts, of which a text is a string. Each text is a paragraph.
pub(crate) fn content_of(parts: impl IntoIterator<Item = Value>) -> Value {
    let mut joined: Vec<Value> = Vec::new();
    for part in parts.into_iter().filter(|part| part != "") {
        match (joined.last_mut(), part) {
            (Some(Value::String(all)), Value::String(text)) => all.extend(["\n\n", &text]),
            (_, part) => joined.push(part),
        }
    }
    match &mut joined[..] {
        [] => "".into(),
        [text @ Value::String(_)] => text.take(),
        _ => joined.into(),
    }
}

/// `messages`, with the server's template, variables and system message.
pub(crate) fn conversation(server: &Server, messages: Vec<Message>) -> Chat {
    let mut chat = server.settings.chat.clone();
    if messages.first().is_none_or(Message::is_system) {
        chat.messages.clear();
    }
    chat.messages.extend(messages);
    chat
}

pub(crate) fn set_thinking(chat: &mut Chat, is_on: bool) {
    chat.variables.insert("enable_thinking".into(), is_on.into());
}

/// OpenAI's effort also switches thinking on, or off if it is `none`.
pub(crate) fn set_effort(chat: &mut Chat, effort: Option<String>) {
    if let Some(effort) = effort {
        set_thinking(chat, effort != "none");
        chat.variables.insert("reasoning_effort".into(), effort.into());
    }
}

/// A request's own variables outrank all others.
pub(crate) fn take_variables(chat: &mut Chat, fields: &mut Fields) -> Result<()> {
    chat.variables.extend(fields.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
    Ok(())
}
