//! `/save` and `/load`. A saved chat is a request of OpenAI's chat API, with a few more fields.

use std::fs::{self, Permissions};
use std::io::{BufWriter, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mlxcel::Chat;
use mlxcel_base::read_text;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tempfile::NamedTempFile;

use super::attachment::Attachment;
use super::conversation::{Conversation, Entry};
use super::settings::Settings;
use crate::files::{ConversationFile, SAVED_CHAT_FORMAT, SAVED_CHAT_VERSION};

#[derive(Serialize)]
struct Saved<'a> {
    format: &'static str,
    version: u64,
    model: &'a str,
    #[serde(flatten)]
    settings: Settings,
    #[serde(skip_serializing_if = "Map::is_empty")]
    chat_template_kwargs: &'a Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tools: Option<&'a Vec<Value>>,
    messages: &'a [Entry],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unsent_media: Vec<Value>,
}

pub struct Loaded {
    pub conversation: Conversation,
    /// The model that the file names.
    pub model: Option<String>,
    /// The fields of the file that mean nothing to a chat.
    pub ignored: Vec<String>,
    is_saved_chat: bool,
}

/// Writes the whole file or nothing. Returns whether it took the place of another.
pub fn save(conversation: &Conversation, model: &str, path: &Path) -> Result<bool> {
    // A link stays, and its target is replaced.
    let path = &fs::canonicalize(path).unwrap_or(path.into());
    let earlier = check_replaceable(path)?;
    let Conversation { frame, settings, entries, waiting, .. } = conversation;
    let saved = Saved {
        format: SAVED_CHAT_FORMAT,
        version: SAVED_CHAT_VERSION,
        model,
        settings: *settings,
        chat_template_kwargs: &frame.variables,
        tools: frame.tools.as_ref(),
        messages: entries,
        unsent_media: waiting.iter().map(Attachment::to_part).collect::<Result<_, _>>()?,
    };
    let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    let file = NamedTempFile::new_in(folder)?;
    let mut writer = BufWriter::new(file.as_file());
    serde_json::to_writer_pretty(&mut writer, &saved)?;
    writeln!(writer)?;
    writer.into_inner().map_err(|failure| failure.into_error())?.sync_all()?;
    let persisted = match &earlier {
        Some(permissions) => {
            file.as_file().set_permissions(permissions.clone())?;
            file.persist(path)
        }
        None => file.persist_noclobber(path),
    };
    persisted.map_err(|failure| failure.error)?;
    Ok(earlier.is_some())
}

/// Fails unless `path` is free, empty or a saved chat. Returns the permissions of a file that is there.
fn check_replaceable(path: &Path) -> Result<Option<Permissions>> {
    let earlier = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => found?,
    };
    ensure!(earlier.is_file(), "it is there already, and is not a file");
    ensure!(!earlier.permissions().readonly(), "it is read-only");
    let is_saved_chat =
        || load(path, Chat::default(), Settings::default()).is_ok_and(|file| file.is_saved_chat);
    ensure!(
        earlier.len() == 0 || is_saved_chat(),
        "it is there already, and is not a chat that this mlxcel could have saved; choose another name"
    );
    Ok(Some(earlier.permissions()))
}

/// Reads a saved chat, or any file that `--messages` takes. It outranks `frame` and `settings`.
pub fn load(path: &Path, mut frame: Chat, settings: Settings) -> Result<Loaded> {
    ensure!(path.is_file(), "there is no file {}; for another model, use /model", path.display());
    let mut file = ConversationFile::parse(path, &read_text(path)?)?;
    let is_saved_chat = file.is_saved_chat;
    let fields = &mut file.fields;
    let mut take_extras = || -> Result<_> {
        let waiting: Vec<Value> = fields.take("unsent_media")?.unwrap_or_default();
        let waiting = waiting.iter().map(Attachment::of_part).collect::<Result<_>>()?;
        Ok((settings.with_fields(fields)?, waiting, fields.take::<Value>("model")?))
    };
    let (settings, waiting, model) =
        take_extras().with_context(|| format!("cannot load {}", path.display()))?;
    // A list that is wrong is refused by `read_into`, with a better error.
    let records = fields.peek("messages").or(fields.peek("conversations"));
    let records = serde_json::from_str::<Vec<Box<RawValue>>>(records.unwrap_or_default());
    let mut ignored = file.read_into(&mut frame)?;
    // In a chat, the user speaks next and the model answers.
    if std::mem::take(&mut frame.continue_final_message) {
        ignored.push("continue_final_message".into());
    }
    if frame.variables.shift_remove("add_generation_prompt").is_some_and(|value| value == false) {
        ignored.push("add_generation_prompt".into());
    }
    let messages = std::mem::take(&mut frame.messages).into_iter().zip(records?);
    let entries = messages.map(|(message, json)| Entry::loaded(message, json)).collect();
    let conversation = Conversation { entries, waiting, ..Conversation::new(frame, settings) };
    let model = model.and_then(|model| model.as_str().map(String::from));
    Ok(Loaded { conversation, model, ignored, is_saved_chat })
}
