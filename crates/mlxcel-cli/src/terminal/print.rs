//! Results go to stdout and everything else to stderr, with no panic if either is closed.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use mlxcel::{Answer, Completion};
use serde::Serialize;

use super::escape::escape_controls;
use super::progress;

/// Prints a line on stderr.
pub fn note(text: impl Display) {
    _ = progress::suspend(|| write(&mut io::stderr(), &format!("{text}\n")));
}

pub fn print(text: &str) -> Result<()> {
    Ok(progress::suspend(|| write(&mut io::stdout(), text))?)
}

pub fn print_line(text: impl Display) -> Result<()> {
    print(&format!("{text}\n"))
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(serde_json::to_string(value)?)
}

/// Prints an answer's text as it arrives.
pub fn stream(mut answer: Answer) -> Result<Completion> {
    let mut stdout = io::stdout();
    let mut prefill_bar = Some(progress::of_prompt(&answer));
    for piece in &mut answer {
        drop(prefill_bar.take());
        write(&mut stdout, &piece?)?;
    }
    drop(prefill_bar);
    write(&mut stdout, "\n")?;
    Ok(answer.finish()?)
}

fn write(stream: &mut (impl Write + IsTerminal), text: &str) -> io::Result<()> {
    let text = if stream.is_terminal() { escape_controls(text) } else { text.into() };
    stream.write_all(text.as_bytes())?;
    stream.flush()
}
