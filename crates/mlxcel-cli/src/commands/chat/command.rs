//! The lines of a chat that start with a slash.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use mlxcel::serving::SamplingOverrides;
use mlxcel::{GenerateOptions, MediaKind};

use crate::args::TokenLimit;

pub const NAMES: [&str; 10] =
    ["/audio", "/bye", "/clear", "/exit", "/help", "/image", "/quit", "/reset", "/set", "/video"];
pub const HELP: &str = r#"/image FILE [TEXT]  add a picture to this message, or to the next
/video, /audio      the same for a video, or for a recording
/set NAME VALUE     change system, temp, top_p, top_k, min_p, repeat_penalty, seed or max_tokens
/reset, /clear      forget the conversation
/exit, /bye, Ctrl-D leave
""" opens and closes a message of several lines. Ctrl-C stops an answer."#;

#[derive(Debug, PartialEq)]
pub enum Command<'a> {
    Exit,
    Help,
    Reset,
    /// A file, and what is said with it.
    Media(MediaKind, PathBuf, &'a str),
    System(&'a str),
    Set {
        name: &'a str,
        value: &'a str,
    },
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
        if let Some(kind) = media_kind(word) {
            ensure!(!rest.is_empty(), "{word} needs a file");
            let (path, text) = split_path(rest);
            return Ok(Some(Self::Media(kind, path, text)));
        }
        Ok(Some(match word {
            "/exit" | "/quit" | "/bye" => Self::Exit,
            "/help" | "/?" => Self::Help,
            "/reset" | "/clear" => Self::Reset,
            "/set" => match first_word(rest.strip_prefix("parameter ").unwrap_or(rest)) {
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

/// The kind of file that `command` adds, if it adds one.
pub fn media_kind(command: &str) -> Option<MediaKind> {
    MediaKind::ALL.into_iter().find(|kind| command.strip_prefix('/') == Some(kind.name()))
}

/// `options` after `/set name value`.
pub fn set(options: &GenerateOptions, name: &str, value: &str) -> Result<GenerateOptions> {
    let mut options = options.clone();
    let mut stated = SamplingOverrides::default();
    let wrong = || format!("{name} cannot be `{value}`");
    match name.replace('-', "_").as_str() {
        "temp" | "temperature" => stated.temperature = Some(value.parse().with_context(wrong)?),
        "top_p" => stated.top_p = Some(value.parse().with_context(wrong)?),
        "top_k" => stated.top_k = Some(value.parse().with_context(wrong)?),
        "min_p" => stated.min_p = Some(value.parse().with_context(wrong)?),
        "repeat_penalty" | "repetition_penalty" => {
            stated.repetition_penalty = Some(value.parse().with_context(wrong)?)
        }
        "seed" => stated.seed = Some(Some(value.parse().with_context(wrong)?)),
        "max_tokens" | "num_predict" => {
            options.max_tokens = value.parse::<TokenLimit>().with_context(wrong)?.0
        }
        _ => bail!("{name} cannot be set; /help lists what can"),
    }
    options.sampling = stated.resolve(options.sampling)?;
    Ok(options)
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
    (word, rest.trim_start())
}

/// The longest start of `text` that names a file, or else its first word, and the rest.
fn split_path(text: &str) -> (PathBuf, &str) {
    /// No path has more words. The limit spares a long pasted text a file look-up for each word.
    const MOST_WORDS: usize = 64;
    let spaces = text.match_indices(char::is_whitespace).map(|(end, _)| end);
    let ends: Vec<usize> = spaces.take(MOST_WORDS).chain([text.len()]).collect();
    let found = ends.iter().rev().find(|&&end| dropped_path(&text[..end]).is_file());
    let end = *found.unwrap_or(&ends[0]);
    (dropped_path(&text[..end]), text[end..].trim_start())
}

/// A path as it is typed, or as a terminal quotes a file that is dropped on it.
fn dropped_path(text: &str) -> PathBuf {
    let mut path = String::new();
    let mut characters = text.trim().trim_matches(['\'', '"']).chars();
    while let Some(character) = characters.next() {
        path.extend(if character == '\\' { characters.next() } else { Some(character) });
    }
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
