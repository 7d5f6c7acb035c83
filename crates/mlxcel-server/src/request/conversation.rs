//! A request's conversation, as the library takes it.

use mlxcel::{Chat, Message};
use serde_json::{Map, Value};

use super::fields::Fields;
use crate::error::{ApiError, Result};
use crate::models::Lease;

/// The template variables that switch thinking. Most templates use the first, and DeepSeek's and
/// Granite's the second.
const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

/// Parses a message of OpenAI's chat API. `place` names it in an error.
pub(crate) fn message(mut fields: Map<String, Value>, place: &str) -> Result<Message> {
    // In OpenAI's API, a null is the same as no field.
    fields.retain(|_, value| !value.is_null());
    Message::try_from(fields)
        .map_err(|error| ApiError::invalid(place, format!("is wrong: {error}")))
}

/// A chat of `messages`, with the model's template, variables and system message.
pub(crate) fn conversation(
    lease: &Lease,
    fields: &mut Fields,
    messages: Vec<Message>,
) -> Result<Chat> {
    for arguments in messages.iter().flat_map(Message::unparsed_arguments) {
        fields.count_embedded(arguments)?;
    }
    let mut chat = lease.chat().clone();
    if messages.first().is_none_or(Message::is_system) {
        chat.messages.clear();
    }
    chat.messages.extend(messages);
    Ok(chat)
}

pub(crate) fn set_thinking(chat: &mut Chat, is_on: bool) {
    for name in THINKING_SWITCHES {
        chat.variables.insert(name.into(), is_on.into());
    }
}

/// OpenAI's effort also switches thinking on, or off if it is `none`.
pub(crate) fn set_effort(chat: &mut Chat, effort: Option<String>) {
    if let Some(effort) = effort {
        set_thinking(chat, effort != "none");
        chat.variables.insert("reasoning_effort".into(), effort.into());
    }
}

/// Takes `chat_template_kwargs`, which outrank all other template variables.
pub(crate) fn take_variables(chat: &mut Chat, fields: &mut Fields) -> Result<()> {
    let variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    // The two names of the thinking switch must agree, so an earlier value is overwritten.
    if let Some(switch) = THINKING_SWITCHES.iter().find_map(|name| variables.get(*name)) {
        for name in THINKING_SWITCHES {
            chat.variables.entry(name).and_modify(|earlier| earlier.clone_from(switch));
        }
    }
    chat.variables.extend(variables);
    Ok(())
}
