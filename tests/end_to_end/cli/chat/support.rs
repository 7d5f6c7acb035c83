//! A chat that runs in a folder of its own, with its lines piped in.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

pub struct Ended {
    pub answers: String,
    pub notes: String,
    pub is_success: bool,
}

pub fn run(command: &mut Command, lines: &str) -> Ended {
    let output = command.with_stdin(lines.as_bytes());
    let [answers, notes] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ended { answers, notes, is_success: output.status.success() }
}

/// `model` is a fixture's name, or a whole path.
pub fn chat_in(folder: &TempDir, model: impl AsRef<Path>) -> Command {
    let mut command = mlxcel("chat --dtype f32 -n 6 --ignore-eos", checkpoint(model));
    command.current_dir(folder).env("HOME", folder.path());
    command
}

impl Ended {
    #[track_caller]
    pub fn says(self, expected: &str) -> Self {
        assert!(self.notes.contains(expected), "`{expected}` is not in: {}", self.notes);
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> String {
        assert!(self.is_success, "{}", self.notes);
        self.answers
    }

    #[track_caller]
    pub fn fails(self, expected: &str) -> String {
        assert!(!self.is_success, "{}", self.notes);
        self.says(expected).answers
    }
}
