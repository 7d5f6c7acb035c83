//! Turns a value in JSON's, Python's or Gemma's notation into compact JSON, as it streams.

use serde_json::{Number, Value};

use crate::formats::{Quote, Syntax};
use crate::reply::scanner::{Halt, Scan, Scanner, matched};

/// The deepest nesting, which is below serde_json's limit of 128.
const MAX_DEPTH: usize = 100;

#[derive(Clone, Debug)]
pub(super) struct LiteralReader {
    syntax: &'static Syntax,
    /// Whether the outermost value is a call's arguments.
    reads_arguments: bool,
    open: Vec<Container>,
    next: Next,
    /// Whether a value has begun within the outermost one.
    pub has_inner_value: bool,
    /// Whether an unescaped quotation mark was taken for part of a string, which may be wrong.
    pub has_ambiguous_quote: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Container {
    Arguments,
    Object,
    List,
    Tuple,
}

#[derive(Clone, Copy, Debug)]
enum Next {
    Value,
    /// A key or an item, or else the closing bracket.
    Entry {
        is_first: bool,
    },
    AfterKey,
    AfterValue,
    Characters {
        quote: &'static Quote,
        is_key: bool,
    },
}

impl LiteralReader {
    pub fn of_value(syntax: &'static Syntax) -> Self {
        let next = Next::Value;
        Self {
            syntax,
            reads_arguments: false,
            open: Vec::new(),
            next,
            has_inner_value: false,
            has_ambiguous_quote: false,
        }
    }

    pub fn of_arguments(syntax: &'static Syntax) -> Self {
        Self { reads_arguments: true, ..Self::of_value(syntax) }
    }

    /// Appends to `json` as far as the text goes. Succeeds once the value is whole.
    pub fn read(&mut self, scanner: &mut Scanner, json: &mut String) -> Scan<()> {
        loop {
            self.next = match (self.next, self.open.last().copied()) {
                (Next::Value, None) if self.reads_arguments => {
                    scanner.expect(self.syntax.argument_brackets[0])?;
                    self.enter(Container::Arguments, json)?
                }
                (Next::Value, _) => self.begin_value(scanner, json)?,
                (Next::Characters { quote, is_key }, _) => {
                    self.read_characters(quote, scanner, json)?;
                    if is_key { Next::AfterKey } else { Next::AfterValue }
                }
                (_, None) => return Ok(()),
                (Next::Entry { is_first }, Some(container)) => {
                    self.begin_entry(container, is_first, scanner, json)?
                }
                (Next::AfterKey, Some(container)) => {
                    // Where argument names have no quotes, models mix up `=` and `:`.
                    let takes_both =
                        container == Container::Arguments && self.syntax.has_bare_arguments;
                    if !(takes_both && scanner.accept("=")?) {
                        scanner.expect(":")?;
                    }
                    json.push(':');
                    Next::Value
                }
                (Next::AfterValue, Some(_)) if scanner.accept(",")? => {
                    Next::Entry { is_first: false }
                }
                (Next::AfterValue, Some(container)) => {
                    scanner.expect(self.closer(container))?;
                    self.leave(container, json)
                }
            };
        }
    }

    fn begin_value(&mut self, scanner: &mut Scanner, json: &mut String) -> Scan<Next> {
        let is_inner = !self.open.is_empty();
        let next = if let Some(quote) = self.accept_quote(scanner)? {
            json.push('"');
            Next::Characters { quote, is_key: false }
        } else if scanner.accept("{")? {
            self.enter(Container::Object, json)?
        } else if scanner.accept("[")? {
            self.enter(Container::List, json)?
        } else if self.syntax.has_python_words && scanner.accept("(")? {
            self.enter(Container::Tuple, json)?
        } else {
            let word = scanner.word(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))?;
            *json += scalar(word).ok_or(Halt::Mismatch)?;
            Next::AfterValue
        };
        self.has_inner_value |= is_inner;
        Ok(next)
    }

    fn begin_entry(
        &mut self,
        container: Container,
        is_first: bool,
        scanner: &mut Scanner,
        json: &mut String,
    ) -> Scan<Next> {
        // A comma may follow the last entry.
        if scanner.accept(self.closer(container))? {
            return Ok(self.leave(container, json));
        }
        let comma = if is_first { "" } else { "," };
        let may_be_bare = match container {
            Container::Arguments => self.syntax.has_bare_arguments,
            Container::Object => self.syntax.has_bare_keys,
            Container::List | Container::Tuple => {
                *json += comma;
                return Ok(Next::Value);
            }
        };
        if let Some(quote) = self.accept_quote(scanner)? {
            json.extend([comma, "\""]);
            return Ok(Next::Characters { quote, is_key: true });
        }
        if !may_be_bare {
            return Err(Halt::Mismatch);
        }
        let key = scanner.word(|character| Syntax::is_in_name(character) || character == ' ')?;
        json.extend([comma, &Value::from(key.trim_end()).to_string()]);
        Ok(Next::AfterKey)
    }

    fn accept_quote(&self, scanner: &mut Scanner) -> Scan<Option<&'static Quote>> {
        for quote in self.syntax.quotes {
            if scanner.accept(quote.mark)? {
                return Ok(Some(quote));
            }
        }
        Ok(None)
    }

    fn read_characters(
        &mut self,
        quote: &Quote,
        scanner: &mut Scanner,
        json: &mut String,
    ) -> Scan<()> {
        loop {
            if let Some(end) = matched(scanner.marker_at(scanner.at, quote.mark))? {
                if !quote.is_ambiguous || self.can_string_end(scanner, end)? {
                    scanner.at = end;
                    json.push('"');
                    return Ok(());
                }
                self.has_ambiguous_quote = true;
            }
            let (character, length) = match scanner.peek()? {
                '\\' if quote.has_escapes => self.escape(scanner)?,
                plain => (plain, plain.len_utf8()),
            };
            push_escaped(json, character);
            scanner.at += length;
        }
    }

    /// Whether the text at `place` can follow a string's end. If not, the quotation mark before it
    /// is an apostrophe, as in `it's`.
    fn can_string_end(&self, scanner: &Scanner, place: usize) -> Scan<bool> {
        let place = scanner.past_space(place);
        let Some(next) = matched(scanner.char_at(place))? else {
            return Ok(true);
        };
        if self.open != [Container::Arguments] {
            return Ok(",:]})".contains(next));
        }
        let after = scanner.past_space(place + next.len_utf8());
        let closer = self.closer(Container::Arguments);
        if closer.starts_with(next) {
            return Ok(matched(scanner.char_at(after))?.is_none_or(|next| ",]<".contains(next)));
        }
        match next {
            ',' => match matched(scanner.word_at(after, Syntax::is_in_name))? {
                Some(end) => {
                    let signs = ["=", self.syntax.after_argument];
                    Ok(scanner.which_at(scanner.past_space(end), signs)?.is_some())
                }
                None => scanner.is_next(after, closer),
            },
            // These signs can follow only a key.
            ':' | '=' => Ok(matches!(self.next, Next::Characters { is_key: true, .. })),
            _ => Ok(false),
        }
    }

    /// The character that the backslash at the scanner begins, and the bytes that it takes.
    fn escape(&self, scanner: &Scanner) -> Scan<(char, usize)> {
        let code = |offset: usize, digits: usize| {
            (0..digits).try_fold(0, |code, index| {
                let digit = scanner.char_at(scanner.at + offset + index)?.to_digit(16);
                Ok(code << 4 | digit.ok_or(Halt::Mismatch)?)
            })
        };
        let (code, length) = match scanner.char_at(scanner.at + 1)? {
            'u' => match code(2, 4)? {
                high @ 0xD800..0xDC00 => {
                    scanner.marker_at(scanner.at + 6, "\\u")?;
                    let units = [high as u16, code(8, 4)? as u16];
                    let pair = char::decode_utf16(units).next().and_then(Result::ok);
                    return Ok((pair.ok_or(Halt::Mismatch)?, 12));
                }
                code => (code, 6),
            },
            'x' if self.syntax.has_python_words => (code(2, 2)?, 4),
            'n' => return Ok(('\n', 2)),
            'r' => return Ok(('\r', 2)),
            't' => return Ok(('\t', 2)),
            'b' => return Ok(('\u{8}', 2)),
            'f' => return Ok(('\u{c}', 2)),
            escaped @ ('"' | '\'' | '\\' | '/') => return Ok((escaped, 2)),
            // An unknown escape, such as a pattern's `\d`, keeps its backslash.
            _ => return Ok(('\\', 1)),
        };
        Ok((char::from_u32(code).ok_or(Halt::Mismatch)?, length))
    }

    fn enter(&mut self, container: Container, json: &mut String) -> Scan<Next> {
        if self.open.len() == MAX_DEPTH {
            return Err(Halt::Mismatch);
        }
        self.open.push(container);
        json.push(if matches!(container, Container::List | Container::Tuple) { '[' } else { '{' });
        Ok(Next::Entry { is_first: true })
    }

    fn leave(&mut self, container: Container, json: &mut String) -> Next {
        self.open.pop();
        json.push(if matches!(container, Container::List | Container::Tuple) { ']' } else { '}' });
        Next::AfterValue
    }

    fn closer(&self, container: Container) -> &'static str {
        match container {
            Container::Arguments => self.syntax.argument_brackets[1],
            Container::Object => "}",
            Container::List => "]",
            Container::Tuple => ")",
        }
    }
}

/// The JSON of `text`, if that is one whole value.
pub(super) fn whole_value(text: &str, syntax: &'static Syntax) -> Option<String> {
    let mut scanner = Scanner::default();
    scanner.text = text.trim().to_owned();
    scanner.has_ended = true;
    let mut json = String::new();
    LiteralReader::of_value(syntax).read(&mut scanner, &mut json).ok()?;
    (scanner.at == scanner.text.len()).then_some(json)
}

/// The JSON of a bare word. A number keeps its digits, which a round trip through `f64` would not.
fn scalar(word: &str) -> Option<&str> {
    match word {
        "true" | "True" => Some("true"),
        "false" | "False" => Some("false"),
        "null" | "None" => Some("null"),
        _ => word.parse::<Number>().is_ok().then_some(word),
    }
}

/// Appends `character` as it stands within a JSON string.
pub(super) fn push_escaped(json: &mut String, character: char) {
    if matches!(character, '"' | '\\' | '\0'..' ') {
        let quoted = Value::from(character.to_string()).to_string();
        *json += &quoted[1..quoted.len() - 1];
    } else {
        json.push(character);
    }
}
