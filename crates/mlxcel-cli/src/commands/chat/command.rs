//! The lines of a chat that start with a slash.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use mlxcel::MediaKind;

use super::paths::{path_of, split_path};
use super::thinking::Thinking;

pub const NAMES: [&str; 13] = [
    "/audio", "/bye", "/clear", "/exit", "/help", "/image", "/load", "/model", "/quit", "/reset",
    "/save", "/set", "/video",
];
pub const HELP: &str = r#"/image FILE [TEXT]  add a picture to this message, or to the next; or just drop the file here
/video, /audio      the same for a video, or for a recording
/set NAME VALUE     change system, temp, top_p, top_k, min_p, repeat_penalty, presence_penalty,
                    frequency_penalty, seed or max_tokens
/set think [LEVEL]  switch thinking on, or choose an effort such as low or high
/set nothink        switch thinking off
/model [NAME]       go on with another model, or say which one answers
/save FILE          write the conversation to a file, with its settings and media
/load FILE          go on with the conversation in a file
/reset, /clear      forget the conversation
/exit, /bye, Ctrl-D leave
""" opens and closes a message of several lines. Ctrl-C stops an answer."#;

pub enum Command<'a> {
    Exit,
    Help,
    Reset,
    /// A file, and what is said with it.
    Media(MediaKind, PathBuf, &'a str),
    System(&'a str),
    Think(Thinking),
    Set {
        name: &'a str,
        value: &'a str,
    },
    Model(Option<PathBuf>),
    Save(PathBuf),
    Load(PathBuf),
}

impl<'a> Command<'a> {
    /// `None` for a message. One may start with a slash too, as a path or a code comment does.
    pub fn parse(line: &'a str) -> Result<Option<Self>> {
        let (word, rest) = first_word(line);
        let is_name =
            |name: &str| name == "?" || name.bytes().all(|byte| byte.is_ascii_alphabetic());
        if !word.strip_prefix('/').is_some_and(is_name) {
            return Ok(None);
        }
        ensure!(!rest.is_empty() || word == "/model" || !takes_path(word), "{word} needs a file");
        if let Some(kind) = media_kind(word) {
            let (path, text) = split_path(rest);
            return Ok(Some(Self::Media(kind, path, text)));
        }
        Ok(Some(match word {
            "/exit" | "/quit" | "/bye" => Self::Exit,
            "/help" | "/?" => Self::Help,
            "/reset" | "/clear" => Self::Reset,
            "/model" => Self::Model((!rest.is_empty()).then(|| path_of(rest))),
            "/save" => Self::Save(path_of(rest)),
            "/load" => Self::Load(path_of(rest)),
            "/set" => match first_word(rest.strip_prefix("parameter ").unwrap_or(rest)) {
                ("think", level) => Self::Think(level.parse()?),
                ("nothink", "") => Self::Think(Thinking::Switch(false)),
                (_, "") => bail!("/set needs a name and a value, as in /set temp 0.5"),
                ("system", text) => Self::System(text.trim_matches('"')),
                (name, value) => Self::Set { name, value },
            },
            // Qwen3's and GLM's switches are meant for the model.
            "/think" | "/nothink" => return Ok(None),
            _ => bail!("unknown command {word}; /help lists the commands"),
        }))
    }
}

pub fn takes_path(command: &str) -> bool {
    media_kind(command).is_some() || matches!(command, "/load" | "/model" | "/save")
}

/// The kind of file that `command` adds, if it adds one.
fn media_kind(command: &str) -> Option<MediaKind> {
    MediaKind::ALL.into_iter().find(|kind| command.strip_prefix('/') == Some(kind.name()))
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
    (word, rest.trim_start())
}
