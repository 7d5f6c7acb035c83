//! Parses one tool call in a given format, as it streams.

mod bare_value;
mod literal;
mod member;
mod parameters;
mod remains;
mod tagged;
mod value_end;

use serde_json::Value;

use self::literal::LiteralReader;
use self::member::MemberReader;
use self::parameters::Parameters;
use self::remains::{arguments_go_on, has_swallowed_more};
use self::tagged::TaggedReader;
use crate::formats::{Arguments, CallFormat, Head, Syntax, Tool};
use crate::reply::part::ReplyPart;
use crate::reply::scanner::{Halt, Scan, Scanner};

#[derive(Clone, Debug)]
pub(super) struct CallReader {
    pub format: &'static CallFormat,
    /// The markers and the head that remain to be parsed before the arguments.
    markers: Vec<&'static str>,
    head: &'static [Head],
    arguments: ArgumentsReader,
    needs_known_name: bool,
    name: Option<String>,
    json: String,
    /// Whether the arguments have closed. The call counts only once the text after them has been
    /// seen.
    has_all_arguments: bool,
    /// How much of `json` has been reported. `None` until the call's start has been reported.
    reported: Option<usize>,
}

#[derive(Clone, Debug)]
enum ArgumentsReader {
    Literal(LiteralReader),
    Member(MemberReader),
    Tagged(TaggedReader),
}

impl CallReader {
    /// `markers` come before the head: the format's openers, or the separator of a list.
    pub fn new(
        format: &'static CallFormat,
        markers: &[&'static str],
        needs_known_name: bool,
    ) -> Self {
        let arguments = match &format.arguments {
            Arguments::Literal(syntax) => {
                ArgumentsReader::Literal(LiteralReader::of_arguments(syntax))
            }
            Arguments::Member(_) => ArgumentsReader::Member(MemberReader::default()),
            Arguments::Tagged(tags) => ArgumentsReader::Tagged(TaggedReader::new(format, tags)),
        };
        Self {
            format,
            markers: markers.to_vec(),
            head: format.outer_head(),
            arguments,
            needs_known_name,
            name: None,
            json: String::new(),
            has_all_arguments: false,
            reported: None,
        }
    }

    /// Parses as far as the text goes, and returns the call once it is whole.
    pub fn read(&mut self, scanner: &mut Scanner, tools: &[Tool]) -> Scan<ReplyPart> {
        let outcome =
            self.read_head(scanner, tools).and_then(|()| self.read_arguments(scanner, tools));
        let tool = self.name.as_deref().and_then(|name| tool_called(name, tools));
        if let Some(tool) = tool {
            self.name = Some(tool.name.clone());
        } else if self.name.take_if(|name| name.is_empty() || self.needs_known_name).is_some() {
            return Err(Halt::Mismatch);
        }
        outcome?;
        let name = self.name.clone().ok_or(Halt::Mismatch)?;
        let arguments = serde_json::from_str(&self.json).map_err(|_| Halt::Mismatch)?;
        let declared = || parameters_of(tool).names();
        let has_lost_arguments = match &self.arguments {
            ArgumentsReader::Literal(reader) => {
                reader.has_ambiguous_quote
                    && has_swallowed_more(&self.json, &arguments, &declared(), tools)
                    || arguments_go_on(scanner, self.format)?
            }
            ArgumentsReader::Member(reader) => {
                let declared = declared();
                let is_argument = |key: &String| declared.is_empty() || declared.contains(&**key);
                reader.other_keys.iter().any(is_argument) || arguments_go_on(scanner, self.format)?
            }
            ArgumentsReader::Tagged(_) => false,
        };
        if has_lost_arguments {
            return Err(Halt::Mismatch);
        }
        Ok(ReplyPart::ToolCall { name, arguments, arguments_json: self.json.clone() })
    }

    /// Whether this is surely a call. With a name and the start of a value, it is no longer prose
    /// that quotes a marker.
    pub fn is_certain(&self) -> bool {
        let has_value = match &self.arguments {
            ArgumentsReader::Literal(reader) => reader.has_inner_value,
            ArgumentsReader::Member(reader) => reader.has_value,
            ArgumentsReader::Tagged(reader) => reader.has_value(),
        };
        has_value && self.name.is_some()
    }

    /// The parts for what has been parsed since the last report. The last brace is held back until
    /// the call `is_whole`, so that no client can run a call that then breaks.
    pub fn report(&mut self, is_whole: bool) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        if self.reported.is_none() {
            parts.extend(self.name.clone().map(ReplyPart::ToolCallStarted));
        }
        let holds_last_brace = !is_whole
            && (self.has_all_arguments
                || matches!(&self.arguments, ArgumentsReader::Member(reader) if reader.has_all_arguments));
        let end = self.json.len() - usize::from(holds_last_brace);
        let start = self.reported.replace(end).unwrap_or(0);
        if start < end {
            parts.push(ReplyPart::ToolCallArguments(self.json[start..end].into()));
        }
        parts
    }

    fn read_head(&mut self, scanner: &mut Scanner, tools: &[Tool]) -> Scan<()> {
        // In a format with an id after the name, a colon ends the name. In other formats it ends a
        // namespace within the name.
        let has_id = self.format.head.iter().any(|part| matches!(part, Head::Filler { .. }));
        let is_in_name = |character| {
            Syntax::is_in_name(character)
                || character == ':' && !has_id
                || tools.iter().any(|tool| tool.name.contains(character))
        };
        while let Some(marker) = self.markers.first() {
            scanner.expect(marker)?;
            self.markers.remove(0);
        }
        while let [part, rest @ ..] = self.head {
            match part {
                Head::Marker(marker) => scanner.expect(marker)?,
                Head::Name => self.name = Some(scanner.word(is_in_name)?.trim_end().into()),
                Head::Filler { until, .. } => scanner.until(until)?,
            }
            self.head = rest;
        }
        Ok(())
    }

    fn read_arguments(&mut self, scanner: &mut Scanner, tools: &[Tool]) -> Scan<()> {
        if self.has_all_arguments {
            return Ok(());
        }
        match &mut self.arguments {
            ArgumentsReader::Literal(reader) => reader.read(scanner, &mut self.json)?,
            ArgumentsReader::Member(reader) => {
                let outcome = reader.read(scanner, &mut self.json);
                self.name.clone_from(&reader.name);
                outcome?;
            }
            ArgumentsReader::Tagged(reader) => {
                let tool = self.name.as_deref().and_then(|name| tool_called(name, tools));
                reader.read(scanner, parameters_of(tool), &mut self.json)?;
            }
        }
        self.has_all_arguments = true;
        Ok(())
    }
}

/// The tool that `name` means. Models invent a namespace before a tool's name, as in `functions.f`
/// or `acme:f`.
fn tool_called<'a>(name: &str, tools: &'a [Tool]) -> Option<&'a Tool> {
    let ends = name.match_indices([':', '.']).take(8).map(|(place, _)| &name[place + 1..]);
    [name].into_iter().chain(ends).find_map(|name| tools.iter().find(|tool| tool.name == name))
}

fn parameters_of(tool: Option<&Tool>) -> Parameters<'_> {
    Parameters(tool.map_or(&Value::Null, |tool| &tool.parameters))
}
