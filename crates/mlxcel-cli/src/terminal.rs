//! Results go to stdout and everything else to stderr, with no panic if either is closed.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use mlxcel::{Answer, Completion, Download};
use serde::Serialize;

/// What a shell reports for a program that Ctrl-C ended.
pub const INTERRUPTED: i32 = 130;

pub fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "{text}");
}

pub fn print_line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(serde_json::to_string(value)?)
}

/// Prints an answer's text as it arrives.
pub fn stream(mut answer: Answer) -> Result<Completion> {
    let mut stdout = io::stdout();
    for piece in &mut answer {
        stdout.write_all(piece?.as_bytes())?;
        stdout.flush()?;
    }
    writeln!(stdout)?;
    Ok(answer.finish()?)
}

/// A bar for each file that takes long enough to want one. Nothing shows outside a terminal.
pub fn download_bar() -> impl Fn(Download) + Send + Sync {
    const SMALL_FILE: u64 = 1 << 20;
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}",
    );
    let bar = ProgressBar::no_length()
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear);
    move |download| {
        if download.total < SMALL_FILE {
            return;
        }
        if bar.message() != download.file {
            bar.reset();
            bar.set_message(download.file.to_owned());
            bar.set_length(download.total);
        }
        bar.set_position(download.done);
        if download.done >= download.total {
            bar.finish_and_clear();
        }
    }
}

/// A bar for `total` requests. Nothing shows outside a terminal.
pub fn count_bar(total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} requests {eta}");
    let bar = ProgressBar::new(total as u64).with_style(style.expect("the template is valid"));
    bar.tick();
    bar
}
