//! Reads what the user types, with a history, completion, and messages of several lines.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::FileHistory;
use rustyline::validate::Validator;
use rustyline::{CompletionType, Config, Helper};

use super::command::{NAMES, takes_path};

const FENCE: &str = r#"""""#;
const HISTORY_ENTRIES: usize = 1000;

pub enum Typed {
    /// One line, which may be a command.
    Line(String),
    /// The text between two `"""`, which is always a message.
    Fenced(String),
}

pub struct Editor {
    lines: rustyline::Editor<Tab, FileHistory>,
    history_file: Option<PathBuf>,
    pub is_interactive: bool,
}

impl Editor {
    pub fn new() -> Result<Self> {
        let config = Config::builder()
            .max_history_size(HISTORY_ENTRIES)?
            .completion_type(CompletionType::List);
        let mut lines = rustyline::Editor::with_config(config.build())?;
        lines.set_helper(Some(Tab(FilenameCompleter::new())));
        let is_interactive = io::stdin().is_terminal();
        let history_file = history_file().filter(|_| is_interactive);
        if let Some(file) = &history_file {
            // A chat works without its history.
            _ = file.parent().map(fs::create_dir_all);
            _ = lines.load_history(file);
        }
        Ok(Self { lines, history_file, is_interactive })
    }

    /// `None` at the end of the input. Ctrl-C drops what was typed.
    pub fn read(&mut self) -> Result<Option<Typed>> {
        loop {
            match self.read_message() {
                Ok(typed) => return Ok(Some(typed)),
                Err(ReadlineError::Interrupted) => {}
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(error).context("cannot read the next message"),
            }
        }
    }

    fn read_message(&mut self) -> rustyline::Result<Typed> {
        let line = self.read_line("> ")?;
        let Some(start) = line.trim_start().strip_prefix(FENCE) else {
            self.remember(&line);
            return Ok(Typed::Line(line));
        };
        let mut text = start.to_owned();
        while !text.trim_end().ends_with(FENCE) {
            text += "\n";
            match self.read_line("… ") {
                Err(ReadlineError::Eof) => text += FENCE,
                line => text += &line?,
            }
        }
        self.remember(&format!("{FENCE}{text}"));
        let inner = text.trim_end().strip_suffix(FENCE).unwrap_or(&text);
        Ok(Typed::Fenced(inner.trim_matches('\n').into()))
    }

    fn read_line(&mut self, prompt: &str) -> rustyline::Result<String> {
        self.lines.readline(if self.is_interactive { prompt } else { "" })
    }

    fn remember(&mut self, entry: &str) {
        _ = self.lines.add_history_entry(entry);
        if let Some(file) = &self.history_file {
            _ = self.lines.append_history(file);
        }
    }
}

fn history_file() -> Option<PathBuf> {
    if env::var_os("MLXCEL_NO_HISTORY").is_some_and(|value| !value.is_empty()) {
        return None;
    }
    let state =
        env::var_os("XDG_STATE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("mlxcel/history"))
}

/// The Tab key completes a command or its file, and in a message inserts a tab.
struct Tab(FilenameCompleter);

impl Completer for Tab {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        place: usize,
        context: &rustyline::Context,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let pair = |text: &str| Pair { display: text.into(), replacement: text.into() };
        let before = &line[..place];
        if before.split_once(' ').is_some_and(|(command, _)| takes_path(command)) {
            return self.0.complete(line, place, context);
        }
        let commands =
            NAMES.into_iter().filter(|name| !before.is_empty() && name.starts_with(before));
        let commands: Vec<Pair> = commands.map(pair).collect();
        Ok(if commands.is_empty() { (place, vec![pair("\t")]) } else { (0, commands) })
    }
}

impl Hinter for Tab {
    type Hint = String;
}
impl Highlighter for Tab {}
impl Validator for Tab {}
impl Helper for Tab {}
