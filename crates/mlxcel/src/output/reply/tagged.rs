//! Turns arguments that stand as bare text between tags into JSON, as they are written.

use serde_json::Value;

use super::bare_value::Types;
use super::literal::push_escaped;
use super::scanner::{Scan, Scanner, matched};
use crate::markup::Tags;

#[derive(Clone, Debug)]
pub(super) struct TaggedReader {
    tags: &'static Tags,
    next: Next,
    pub has_value: bool,
}

#[derive(Clone, Copy, Debug)]
enum Next {
    ArgumentOrEnd,
    Key,
    /// The line break that a family writes before a value is no part of it.
    LineBreak(Types),
    /// A value since `start`, which is held back while it may be something other than a string.
    Undecided {
        types: Types,
        start: usize,
        first_visible: usize,
    },
    Characters,
}

impl TaggedReader {
    pub fn new(tags: &'static Tags) -> Self {
        Self { tags, next: Next::ArgumentOrEnd, has_value: false }
    }

    /// Appends to `json` as far as the text goes. Succeeds after the last argument.
    pub fn read(&mut self, scanner: &mut Scanner, schema: &Value, json: &mut String) -> Scan<()> {
        loop {
            self.next = match self.next {
                Next::ArgumentOrEnd if scanner.accept(self.tags.before_key)? => Next::Key,
                Next::ArgumentOrEnd => {
                    scanner.expect(self.tags.end)?;
                    *json += if self.has_value { "}" } else { "{}" };
                    return Ok(());
                }
                Next::Key => {
                    let key = scanner.until(self.tags.before_value)?.trim();
                    *json +=
                        &format!("{}{}:", if self.has_value { ',' } else { '{' }, Value::from(key));
                    self.has_value = true;
                    Next::LineBreak(Types::of(key, schema))
                }
                Next::LineBreak(types) => {
                    if self.tags.before_value.ends_with('\n') && scanner.peek()? == '\n' {
                        scanner.at += 1;
                    }
                    Next::Undecided { types, start: scanner.at, first_visible: scanner.at }
                }
                Next::Undecided { types, start, first_visible } => {
                    self.decide(types, start, first_visible, scanner, json)?
                }
                Next::Characters => match self.end_of_value(scanner)? {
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

    /// Takes one more character of a value whose type is open, or its end.
    fn decide(
        &self,
        types: Types,
        start: usize,
        mut first_visible: usize,
        scanner: &mut Scanner,
        json: &mut String,
    ) -> Scan<Next> {
        if !types.may_fit(&scanner.text[first_visible..scanner.at]) {
            json.push('"');
            scanner.at = start;
            return Ok(Next::Characters);
        }
        if let Some(end) = self.end_of_value(scanner)? {
            *json += &types.json_of(&scanner.text[start..scanner.at]);
            scanner.at = end;
            return Ok(Next::ArgumentOrEnd);
        }
        let character = scanner.peek()?;
        if character.is_whitespace() && first_visible == scanner.at {
            first_visible += character.len_utf8();
        }
        scanner.at += character.len_utf8();
        Ok(Next::Undecided { types, start, first_visible })
    }

    /// Where the closing tag ends, if the value ends here. A value may quote that tag, so it counts
    /// only before another argument or the end of the call.
    fn end_of_value(&self, scanner: &Scanner) -> Scan<Option<usize>> {
        let Tags { before_key, after_value, end, .. } = self.tags;
        let has_line_break = after_value.starts_with('\n') && scanner.peek()? == '\n';
        let place = scanner.at + usize::from(has_line_break);
        let Some(after) = matched(scanner.marker_at(place, after_value))? else {
            return Ok(None);
        };
        Ok((scanner.is_next(after, before_key)? || scanner.is_next(after, end)?).then_some(after))
    }
}
