//! A conversation: a list of messages, a saved request or chat, or a record of a data set.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mlxcel::{Chat, GenerateOptions, Message, ToolChoice};
use mlxcel_server::request::{Fields, take_messages, take_template_settings, take_tools};
use serde_json::value::RawValue;

use super::json;
use super::text::read_input;

/// The `format` and the `version` of what a chat's `/save` writes.
pub const SAVED_CHAT_FORMAT: &str = "mlxcel-chat";
pub const SAVED_CHAT_VERSION: u64 = 1;

/// A file of which a caller may take some fields, before the conversation is read from the rest.
pub struct ConversationFile<'a> {
    path: &'a Path,
    pub fields: Fields,
    pub is_saved_chat: bool,
}

/// Reads the file into `chat`, which holds what the flags say on entry.
pub fn read_conversation(path: &Path, chat: &mut Chat) -> Result<()> {
    let others = ConversationFile::parse(path, &read_input(path)?)?.read_into(chat)?;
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

impl<'a> ConversationFile<'a> {
    pub fn parse(path: &'a Path, text: &str) -> Result<Self> {
        let mut fields = fields_in(text).with_context(|| not_a_conversation(path))?;
        let is_saved_chat = fields.peek("format") == Some(&format!("\"{SAVED_CHAT_FORMAT}\""));
        if is_saved_chat {
            match fields.take("version").ok().flatten() {
                Some(1..=SAVED_CHAT_VERSION) => fields.ignore(&["format"]),
                Some(newer @ 1..) => bail!(
                    "{} is a saved chat of version {newer}, and this mlxcel reads up to version \
                     {SAVED_CHAT_VERSION}; update mlxcel",
                    path.display()
                ),
                _ => bail!("{} is a saved chat, but has no valid `version`", path.display()),
            }
        }
        Ok(Self { path, fields, is_saved_chat })
    }

    /// Returns the names of the fields that have no bearing on `chat`.
    pub fn read_into(self, chat: &mut Chat) -> Result<Vec<String>> {
        read_fields(self.fields, chat).with_context(|| not_a_conversation(self.path))
    }
}

fn not_a_conversation(path: &Path) -> String {
    format!("{} is not a conversation", path.display())
}

fn fields_in(text: &str) -> Result<Fields> {
    let json: Box<RawValue> = json::parse(text)?;
    Ok(match json.get().as_bytes()[0] {
        b'{' => Fields::lenient(json.get())?,
        b'[' => Fields::lenient(&format!(r#"{{"messages": {json}}}"#))?,
        _ => bail!("expected a list of messages, or an object with `messages` and `tools`"),
    })
}

fn read_fields(mut fields: Fields, chat: &mut Chat) -> Result<Vec<String>> {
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
