//! A conversation: a list of messages, a saved request, or a record of a data set.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mlxcel::{Chat, GenerateOptions, Message, ToolChoice};
use mlxcel_server::request::{Fields, take_messages, take_template_settings, take_tools};
use serde_json::value::RawValue;

use super::json;
use super::text::read_input;

/// Reads the file into `chat`, which holds what the flags say on entry.
pub fn read_conversation(path: &Path, chat: &mut Chat) -> Result<()> {
    let text = read_input(path)?;
    let mut read = || {
        let json: Box<RawValue> = json::parse(&text)?;
        let mut fields = match json.get().as_bytes()[0] {
            b'{' => Fields::lenient(json.get())?,
            b'[' => Fields::lenient(&format!(r#"{{"messages": {json}}}"#))?,
            _ => bail!("expected a list of messages, or an object with `messages` and `tools`"),
        };
        let messages = take_conversation(&mut fields)?;
        take_template_settings(&mut fields, chat)?;
        let mut options = GenerateOptions::default();
        take_tools(&mut fields, chat, &mut options)?;
        fields.ignore(&["id", "model", "stream", "stream_options"]);
        let mut others = fields.finish()?;
        if options.tool_choice != ToolChoice::Auto || options.allowed_tools.is_some() {
            others.push("tool_choice".into());
        }
        others.extend(options.parallel_tool_calls.map(|_| "parallel_tool_calls".into()));
        chat.messages = messages.context("it has no `messages`")?;
        Ok(others)
    };
    let others = read().with_context(|| format!("{} is not a conversation", path.display()))?;
    ensure!(!chat.messages.is_empty(), "{} has no messages", path.display());
    if !others.is_empty() {
        let others = others.join(", ");
        tracing::warn!(
            "flags set the options, so these fields of {} are ignored: {others}",
            path.display()
        );
    }
    Ok(())
}

/// Takes `messages`, which ShareGPT's data sets call `conversations`.
pub fn take_conversation(fields: &mut Fields) -> Result<Option<Vec<Message>>> {
    match (take_messages(fields, "messages")?, take_messages(fields, "conversations")?) {
        (Some(one), Some(other)) if one != other => {
            bail!("`messages` and `conversations` mean the same, but differ")
        }
        (one, other) => Ok(one.or(other)),
    }
}
