//! A conversation: a list of messages, a saved request, or a record of a data set.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mlxcel::Message;
use serde_json::{Map, Value};

use super::json::{self, Fields};
use super::text::read_input;

pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Option<Vec<Value>>,
    pub continue_final_message: Option<bool>,
    pub add_generation_prompt: Option<bool>,
}

impl Conversation {
    /// Returns the template's variables too.
    pub fn read(path: &Path) -> Result<(Self, Map<String, Value>)> {
        let text = read_input(path)?;
        let read = || {
            let mut fields = Fields::new(match json::parse(&text)? {
                Value::Object(fields) => fields,
                list @ Value::Array(_) => Map::from_iter([("messages".into(), list)]),
                _ => bail!("expected a list of messages, or an object with `messages` and `tools`"),
            });
            let conversation = Self::take(&mut fields)?;
            let variables = fields.take(&["chat_template_kwargs"])?.unwrap_or_default();
            fields.pass_over(&["id", "model", "stream", "stream_options", "user", "metadata"]);
            let others = fields.finish()?;
            Ok((conversation.context("it has no `messages`")?, variables, others))
        };
        let (conversation, variables, others) =
            read().with_context(|| format!("{} is not a conversation", path.display()))?;
        ensure!(!conversation.messages.is_empty(), "{} has no messages", path.display());
        if !others.is_empty() {
            let others = others.join(", ");
            tracing::warn!(
                "flags set the options, so these fields of {} are ignored: {others}",
                path.display()
            );
        }
        Ok((conversation, variables))
    }

    /// `None` if `fields` has no messages.
    pub fn take(fields: &mut Fields) -> Result<Option<Self>> {
        let messages = fields.take(&["messages", "conversations"])?;
        messages.map(|messages| Self::of(messages, fields)).transpose()
    }

    /// `fields` may have its tools.
    pub fn of(messages: Vec<Map<String, Value>>, fields: &mut Fields) -> Result<Self> {
        let message = |(index, message)| {
            Message::try_from(from_share_gpt(message))
                .with_context(|| format!("`messages[{index}]` is wrong"))
        };
        let messages = messages.into_iter().enumerate().map(message).collect::<Result<_>>()?;
        Ok(Self {
            messages,
            tools: fields.take(&["tools"])?,
            continue_final_message: fields.take(&["continue_final_message"])?,
            add_generation_prompt: fields.take(&["add_generation_prompt"])?,
        })
    }
}

/// ShareGPT's data sets have `from` and `value` for `role` and `content`.
fn from_share_gpt(mut message: Map<String, Value>) -> Map<String, Value> {
    let role = match message.get("from").and_then(Value::as_str) {
        _ if message.contains_key("role") => return message,
        Some("human") => "user",
        Some("gpt" | "chatgpt" | "bard" | "bing" | "model") => "assistant",
        Some("observation" | "function_response") => "tool",
        Some(role) => role,
        None => return message,
    };
    message.insert("role".into(), role.into());
    message.shift_remove("from");
    if let Some(content) = message.shift_remove("value") {
        message.insert("content".into(), content);
    }
    message
}
