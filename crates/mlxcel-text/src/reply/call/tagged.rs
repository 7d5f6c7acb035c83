//! Turns arguments that stand as bare text between tags into JSON, as they stream.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::Value;

use super::bare_value::{Label, can_only_be_string, json_of, may_be_string};
use super::literal::push_escaped;
use super::parameters::Parameters;
use super::value_end::{TaggedValue, can_follow_value, has_likeness_of, is_tag_at, key_at};
use crate::formats::{CallFormat, Tags};
use crate::reply::scanner::{Halt, Scan, Scanner, matched};

/// The most values with tags in them, in one call. For each, the rest of the reply is scanned.
const MAX_DOUBTS: usize = 100;

#[derive(Clone, Debug)]
pub(super) struct TaggedReader {
    format: &'static CallFormat,
    tags: &'static Tags,
    next: Next,
    keys: HashSet<String>,
    /// The current argument: its key and label, the start of its value, and the span of what ends
    /// the value, once that is known.
    key: String,
    label: Label,
    start: usize,
    end: Option<Range<usize>>,
    doubts: usize,
}

#[derive(Clone, Copy, Debug)]
enum Next {
    ArgumentOrEnd,
    Key,
    BeforeValue,
    /// A value that is held back while it may be something other than a string.
    Undecided {
        first_visible: usize,
    },
    Characters,
}

impl TaggedReader {
    pub fn new(format: &'static CallFormat, tags: &'static Tags) -> Self {
        Self {
            format,
            tags,
            next: Next::ArgumentOrEnd,
            keys: HashSet::new(),
            key: String::new(),
            label: Label::Absent,
            start: 0,
            end: None,
            doubts: 0,
        }
    }

    pub fn has_value(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Appends to `json` as far as the text goes. Succeeds after the last argument.
    pub fn read(
        &mut self,
        scanner: &mut Scanner,
        parameters: Parameters,
        json: &mut String,
    ) -> Scan<()> {
        loop {
            self.next = match self.next {
                Next::ArgumentOrEnd if scanner.accept(self.tags.before_key)? => Next::Key,
                Next::ArgumentOrEnd => {
                    // Models sometimes skip the tag that ends the arguments, and go straight on to
                    // the marker that closes the call.
                    let close = self.format.close.first().copied().filter(|_| self.has_value());
                    if scanner.which_at(scanner.at, close)?.is_none() {
                        scanner.expect(self.tags.end)?;
                    }
                    *json += if self.has_value() { "}" } else { "{}" };
                    return Ok(());
                }
                Next::Key => {
                    self.read_key(scanner, parameters)?;
                    let before = if self.has_value() { ',' } else { '{' };
                    *json += &format!("{before}{}:", Value::from(self.key.as_str()));
                    self.keys.insert(self.key.clone());
                    Next::BeforeValue
                }
                Next::BeforeValue => {
                    scanner.at = self.value_start(scanner)?;
                    (self.start, self.end) = (scanner.at, None);
                    if self.label == Label::String && may_be_string(&self.key, parameters) {
                        json.push('"');
                        Next::Characters
                    } else {
                        Next::Undecided { first_visible: scanner.at }
                    }
                }
                Next::Undecided { first_visible } => {
                    self.decide(first_visible, scanner, parameters, json)?
                }
                Next::Characters => match self.end_of_value(scanner, parameters)? {
                    Some(end) => {
                        json.push('"');
                        scanner.at = end;
                        Next::ArgumentOrEnd
                    }
                    None => {
                        let character = scanner.peek()?;
                        push_escaped(json, character);
                        scanner.at += character.len_utf8();
                        Next::Characters
                    }
                },
            };
        }
    }

    fn read_key(&mut self, scanner: &mut Scanner, parameters: Parameters) -> Scan<()> {
        let (key, label, end) = key_at(scanner, scanner.at, self.tags)?;
        // A key without its closing bracket may have run into its value, so it must be one that the
        // schema names.
        if !scanner.text[..end].ends_with('>') && !parameters.names().contains(key) {
            return Err(Halt::Mismatch);
        }
        self.key = key.into();
        self.label = label;
        scanner.at = end;
        Ok(())
    }

    /// Where the value starts, after the line break or tag that the family writes before it.
    fn value_start(&self, scanner: &Scanner) -> Scan<usize> {
        let tag = match self.tags.key_end_and_value_start().1 {
            "" => return Ok(scanner.at),
            "\n" => return Ok(scanner.at + usize::from(scanner.peek()? == '\n')),
            tag => tag,
        };
        let place = scanner.past_space(scanner.at);
        if let Some(end) = matched(scanner.marker_at(place, tag))? {
            return Ok(end);
        }
        // Models sometimes drop that tag, which is accepted. But the remains of a damaged tag must
        // not pass for the value.
        let near = place + 2 * tag.len();
        if scanner.text.len() < near && !scanner.has_ended {
            return Err(Halt::Incomplete);
        }
        let near = &scanner.text[place..scanner.text.floor_char_boundary(near)];
        let near = near.split("</").next().unwrap_or(near);
        let is_damaged = near.starts_with('<') || has_likeness_of(near, tag);
        if is_damaged { Err(Halt::Mismatch) } else { Ok(place) }
    }

    /// Consumes one more character of a value whose type is undecided, or the value's end.
    fn decide(
        &mut self,
        mut first_visible: usize,
        scanner: &mut Scanner,
        parameters: Parameters,
        json: &mut String,
    ) -> Scan<Next> {
        let beginning = &scanner.text[first_visible..scanner.at];
        if self.label != Label::Json && can_only_be_string(beginning, &self.key, parameters) {
            json.push('"');
            scanner.at = self.start;
            return Ok(Next::Characters);
        }
        if let Some(end) = self.end_of_value(scanner, parameters)? {
            let earlier = || serde_json::from_str(&format!("{json}null}}")).unwrap_or_default();
            let text = &scanner.text[self.start..scanner.at];
            let value = json_of(text, self.label, &self.key, parameters, earlier);
            *json += &value;
            scanner.at = end;
            return Ok(Next::ArgumentOrEnd);
        }
        let character = scanner.peek()?;
        if character.is_whitespace() && first_visible == scanner.at {
            first_visible += character.len_utf8();
        }
        scanner.at += character.len_utf8();
        Ok(Next::Undecided { first_visible })
    }

    /// The offset at which the call goes on, if the value ends at the scanner's position.
    fn end_of_value(
        &mut self,
        scanner: &mut Scanner,
        parameters: Parameters,
    ) -> Scan<Option<usize>> {
        let Self { format, tags, start, .. } = *self;
        if self.end.is_none() {
            let has_line_break = tags.after_value.contains('\n') && scanner.peek()? == '\n';
            let place = scanner.at + usize::from(has_line_break);
            if scanner.char_at(place)? != '<' {
                return Ok(None);
            }
            if let Some(after) = matched(scanner.marker_at(place, tags.after_value))?
                && can_follow_value(scanner, after, format, tags)?
            {
                let is_in_value = has_line_break && !tags.after_value.starts_with('\n');
                return Ok((!is_in_value).then_some(after));
            }
            if !is_tag_at(scanner, place, tags)? {
                return Ok(None);
            }
            if !scanner.has_ended {
                return Err(Halt::Incomplete);
            }
            self.doubts += 1;
            let (declared, given) = (parameters.names(), &self.keys);
            self.end = TaggedValue { scanner, format, tags, start, declared, given }.end().ok();
            if self.end.is_none() || self.doubts > MAX_DOUBTS {
                // The rest of the reply is skipped, so that calls which the value quotes do not
                // count either.
                scanner.at = scanner.text.len();
                return Err(Halt::Mismatch);
            }
        }
        Ok(self.end.as_ref().filter(|end| end.start <= scanner.at).map(|end| end.end))
    }
}
