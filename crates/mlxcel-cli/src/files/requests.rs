//! The requests of a batch: JSON Lines, read as they are needed, or one JSON array.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::iter;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mlxcel::Error;
use mlxcel_base::decode_stream;
use serde_json::value::RawValue;

use super::json;
use crate::terminal::progress;

/// A file is not JSON Lines if none of this many lines at its start looks like JSON.
const SAMPLED_LINES: usize = 20;

/// A line's number, or a place in an array, and what is there.
type Numbered<T> = (usize, Result<T>);

pub struct Requests {
    pub items: Box<dyn Iterator<Item = Numbered<Box<RawValue>>>>,
    /// The number of requests, for a progress bar. `None` if no bar is shown, or the input is a pipe.
    pub total: Option<usize>,
}

impl Requests {
    /// `path` is a file, or `-` for stdin.
    pub fn open(path: &Path) -> Result<Self> {
        let mut lines = lines_of(path)?;
        let is_other =
            |line: &Result<String>| line.as_ref().is_ok_and(|line| !line.starts_with(['{', '[']));
        // A pipe is not read further ahead than it must be.
        let mut start = vec![lines.next().context("the batch has no requests")?];
        while start.iter().all(|(_, line)| is_other(line)) {
            start.push(lines.next().filter(|_| start.len() < SAMPLED_LINES).context(
                "the batch is not JSON Lines, which has a JSON object on each line, such as \
                 {\"prompt\": \"Hello\"}; convert a CSV file or a list of texts to that first",
            )?);
        }
        let spans_lines = start[0].1.as_ref().is_ok_and(|line| starts_whole_json(line));
        let lines = start.into_iter().chain(lines);
        if spans_lines {
            let items =
                read_whole(lines).context("the batch is neither JSON Lines nor a JSON array")?;
            let total = Some(items.len());
            return Ok(Self { items: Box::new((1..).zip(items.into_iter().map(Ok))), total });
        }
        let parse =
            |line: String| json::parse(line.trim_end_matches(',')).context("the line is not JSON");
        let items = Box::new(lines.map(move |(number, line)| (number, line.and_then(parse))));
        let can_count = path != "-" && path.is_file();
        let total = (can_count && progress::is_shown()).then(|| lines_of(path)).transpose()?;
        Ok(Self { items, total: total.map(Iterator::count) })
    }
}

/// Whether this first line starts JSON that spans lines. A line that is merely broken does not count,
/// since it must fail alone.
fn starts_whole_json(line: &str) -> bool {
    let items = line.strip_prefix('[').map(str::trim_start);
    // Where lines end in a carriage return alone, the first is the whole file.
    items.is_some_and(|items| items.is_empty() || items.starts_with(['{', '"', '/', ']']))
        || line == "{"
        || line.contains("}\r")
}

/// The numbered lines, without blank ones, comments and Markdown's fences. They end after an I/O error.
fn lines_of(path: &Path) -> Result<impl Iterator<Item = Numbered<String>> + use<>> {
    let unreadable = |error| Error::reading(path, error);
    let source: Box<dyn BufRead> = match path == "-" {
        true => Box::new(io::stdin().lock()),
        false => Box::new(BufReader::new(File::open(path).map_err(unreadable)?)),
    };
    let mut has_failed = false;
    let lines = decode_stream(source).map_err(unreadable)?.split(b'\n');
    let lines = lines.take_while(move |line| !std::mem::replace(&mut has_failed, line.is_err()));
    let text_of = |line: io::Result<Vec<u8>>| {
        let line = String::from_utf8(line?)
            .ok()
            .context("the line is not UTF-8 or UTF-16 text; save it as UTF-8")?;
        // Files that were joined have a byte-order mark on a later line too.
        Ok(line.trim_start_matches('\u{feff}').trim().to_owned())
    };
    let is_empty = |line: &String| {
        line.is_empty() || ["//", "#", "```"].iter().any(|mark| line.starts_with(mark))
    };
    Ok((1..).zip(lines.map(text_of)).filter(move |(_, line)| !line.as_ref().is_ok_and(is_empty)))
}

/// Parses the whole input: an array, or objects that each take several lines.
fn read_whole(lines: impl Iterator<Item = Numbered<String>>) -> Result<Vec<Box<RawValue>>> {
    let mut text = String::new();
    let mut lines_so_far = 1;
    for (number, line) in lines {
        // An error's line number must be the file's.
        text.extend(iter::repeat_n('\n', number - lines_so_far));
        text += &line.with_context(|| format!("line {number}"))?;
        lines_so_far = number;
    }
    let mut items = Vec::new();
    for value in serde_json::Deserializer::from_str(&json::plain(&text)).into_iter() {
        let value: Box<RawValue> = value?;
        if value.get().starts_with('[') {
            items.extend(serde_json::from_str::<Vec<_>>(value.get())?);
        } else {
            items.push(value);
        }
    }
    ensure!(!items.is_empty(), "it has no requests");
    Ok(items)
}
