//! Reads one tool call in a given format, as it is written.

use serde_json::Value;

use super::literal::LiteralReader;
use super::member::MemberReader;
use super::part::ReplyPart;
use super::scanner::{Halt, Scan, Scanner};
use super::tagged::TaggedReader;
use crate::markup::{Arguments, CallFormat, Head, Syntax, Tool};

#[derive(Clone, Debug)]
pub(super) struct CallReader {
    pub format: &'static CallFormat,
    /// What is yet to be read before the arguments.
    markers: Vec<&'static str>,
    head: &'static [Head],
    arguments: ArgumentsReader,
    needs_known_name: bool,
    name: Option<String>,
    json: String,
    /// How much of `json` has been reported, once the call has been.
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
        let (head, arguments) = match &format.arguments {
            Arguments::Literal(syntax) => {
                (format.head, ArgumentsReader::Literal(LiteralReader::of_arguments(syntax)))
            }
            Arguments::Member => (&[][..], ArgumentsReader::Member(MemberReader::default())),
            Arguments::Tagged(tags) => {
                (format.head, ArgumentsReader::Tagged(TaggedReader::new(tags)))
            }
        };
        Self {
            format,
            markers: markers.to_vec(),
            head,
            arguments,
            needs_known_name,
            name: None,
            json: String::new(),
            reported: None,
        }
    }

    /// Reads as far as the text goes, and returns the call once it is whole.
    pub fn read(&mut self, scanner: &mut Scanner, tools: &[Tool]) -> Scan<ReplyPart> {
        let outcome =
            self.read_head(scanner, tools).and_then(|()| self.read_arguments(scanner, tools));
        let is_unknown = |name: &str| !tools.iter().any(|tool| tool.name == name);
        let is_refused =
            |name: &mut String| name.is_empty() || self.needs_known_name && is_unknown(name);
        if self.name.take_if(is_refused).is_some() {
            return Err(Halt::Mismatch);
        }
        outcome?;
        let name = self.name.clone().ok_or(Halt::Mismatch)?;
        let arguments = serde_json::from_str(&self.json).map_err(|_| Halt::Mismatch)?;
        Ok(ReplyPart::ToolCall { name, arguments })
    }

    /// With a name and the start of a value, it is no longer prose that quotes a marker.
    pub fn is_certain(&self) -> bool {
        let has_value = match &self.arguments {
            ArgumentsReader::Literal(reader) => reader.has_inner_value,
            ArgumentsReader::Member(reader) => reader.has_value,
            ArgumentsReader::Tagged(reader) => reader.has_value,
        };
        has_value && self.name.is_some()
    }

    /// What has been read since the last report. The arguments become valid JSON only once the call
    /// `is_whole`, so that nobody runs one that breaks.
    pub fn report(&mut self, is_whole: bool) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        if self.reported.is_none() {
            parts.extend(self.name.clone().map(ReplyPart::ToolCallStarted));
        }
        let holds_last_brace = !is_whole
            && matches!(&self.arguments, ArgumentsReader::Member(reader) if reader.has_all_arguments);
        let end = self.json.len() - usize::from(holds_last_brace);
        let start = self.reported.replace(end).unwrap_or(0);
        if start < end {
            parts.push(ReplyPart::ToolCallArguments(self.json[start..end].into()));
        }
        parts
    }

    fn read_head(&mut self, scanner: &mut Scanner, tools: &[Tool]) -> Scan<()> {
        let is_in_name = |character| {
            Syntax::is_in_name(character) || tools.iter().any(|tool| tool.name.contains(character))
        };
        while let Some(marker) = self.markers.first() {
            scanner.expect(marker)?;
            self.markers.remove(0);
        }
        while let [part, rest @ ..] = self.head {
            match part {
                Head::Marker(marker) => scanner.expect(marker)?,
                Head::Name => self.name = Some(scanner.word(is_in_name)?.trim_end().into()),
                Head::Filler { until, .. } => _ = scanner.until(until)?,
            }
            self.head = rest;
        }
        Ok(())
    }

    fn read_arguments(&mut self, scanner: &mut Scanner, tools: &[Tool]) -> Scan<()> {
        match &mut self.arguments {
            ArgumentsReader::Literal(reader) => reader.read(scanner, &mut self.json),
            ArgumentsReader::Member(reader) => {
                let outcome = reader.read(scanner, &mut self.json);
                self.name.clone_from(&reader.name);
                outcome
            }
            ArgumentsReader::Tagged(reader) => {
                let tool = tools.iter().find(|tool| Some(&tool.name) == self.name.as_ref());
                reader.read(
                    scanner,
                    tool.map_or(&Value::Null, |tool| &tool.parameters),
                    &mut self.json,
                )
            }
        }
    }
}
