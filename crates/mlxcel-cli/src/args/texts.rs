//! The texts that `embed` and `rerank` read.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::model::ModelArgs;
use crate::files::{has_piped_input, read_input};

#[derive(Args)]
#[command(next_help_heading = "Input")]
pub struct TextArgs {
    /// Read the texts from this file, one a line; - is stdin, which is also read if there is no text
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,

    /// Each line is a JSON string, so that a text can have several lines
    #[arg(long)]
    jsonl: bool,
}

impl TextArgs {
    /// Takes the model from the first of `words`, if nothing else names one or a file has the texts.
    pub fn take_model(&self, words: &mut Vec<String>, model: &mut ModelArgs) -> Result<()> {
        let is_named = !model.sources().is_empty();
        let is_name = |word: &String| {
            Path::new(word).is_dir() || !is_named && !word.contains(char::is_whitespace)
        };
        if (!is_named || self.file.is_some()) && words.first().is_some_and(is_name) {
            model.set(Some(words.remove(0).into()))?;
        }
        Ok(())
    }

    /// Returns the texts `given` on the command line, or else the lines of the file or of stdin. An
    /// empty line is a text too, so that the results line up with the input.
    pub fn read(&self, given: Vec<String>) -> Result<Vec<String>> {
        if !given.is_empty() {
            ensure!(self.file.is_none(), "give texts or --file, not both");
            ensure!(
                !self.jsonl,
                "--jsonl is for a file or stdin, not for texts on the command line"
            );
            return Ok(given);
        }
        let path = self.file.as_deref().or_else(|| has_piped_input().then_some(Path::new("-")));
        let path =
            path.context("there is no text; give some, pass --file, or pipe in one a line")?;
        let content = read_input(path)?;
        let name = if path == "-" { "stdin".into() } else { path.display().to_string() };
        ensure!(!content.is_empty(), "{name} holds no text");
        let parse = |(line, number): (&str, usize)| {
            if !self.jsonl {
                return Ok(line.to_owned());
            }
            serde_json::from_str(line)
                .with_context(|| format!("line {number} of {name} is not a JSON string"))
        };
        content.lines().zip(1..).map(parse).collect()
    }
}
