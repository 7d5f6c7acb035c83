//! Values as Python prints them. minijinja spells floats and unprintable characters differently.

use std::sync::LazyLock;

use minijinja::Value;
use minijinja::value::ValueKind;
use regex_syntax::hir::{Class, ClassUnicode, HirKind};

/// Deeper than any schema. A namespace can contain itself, so printing needs limits on both depth
/// and size.
const MAX_DEPTH: usize = 128;
const MAX_BYTES: usize = 64 << 20;
/// The line width of Python's `pprint`.
const LINE_WIDTH: usize = 80;

pub(super) fn spell_float(value: f64) -> String {
    // Rust switches to an exponent at the same sizes as Python, but writes it with no plus sign and
    // no second digit.
    let text = format!("{value:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

/// Python's `str`, as a value. A string stays as it is.
pub(super) fn as_text(value: &Value) -> Value {
    match value.kind() {
        ValueKind::String => value.clone(),
        ValueKind::Undefined => "".into(),
        _ => repr(value).into(),
    }
}

pub(super) fn repr(value: &Value) -> String {
    let mut printer = Printer { text: String::new(), sorts_keys: false, wraps: false };
    printer.print(value, 0, MAX_DEPTH);
    printer.text
}

/// Python's `pprint`, except that a long string stays on one line.
pub(super) fn pprint(value: &Value) -> String {
    let mut printer = Printer { text: String::new(), sorts_keys: true, wraps: true };
    printer.print(value, 0, MAX_DEPTH);
    printer.text
}

struct Printer {
    text: String,
    sorts_keys: bool,
    /// Whether a list or a mapping that is too long for its line gets a line for each item.
    wraps: bool,
}

impl Printer {
    /// Prints `value`. `following` is how many characters will come after it on its line.
    fn print(&mut self, value: &Value, following: usize, depth: usize) {
        if depth == 0 || self.text.len() > MAX_BYTES {
            return self.text.push_str("...");
        }
        match (value.kind(), value.as_str()) {
            (ValueKind::String, Some(text)) => self.quote(text),
            (ValueKind::Number, _) if !value.is_integer() => {
                self.text += &spell_float(f64::try_from(value.clone()).unwrap_or(f64::NAN));
            }
            (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) => {
                self.print_items(value, following, depth - 1);
            }
            _ => self.text += &value.to_string(),
        }
    }

    fn print_items(&mut self, value: &Value, following: usize, depth: usize) {
        let is_map = value.kind() == ValueKind::Map;
        let mut items = Vec::from_iter(value.try_iter().into_iter().flatten());
        if is_map && self.sorts_keys {
            items.sort();
        }
        let [open, close] = match items.len() {
            _ if is_map => ["{", "}"],
            1 if value.is_tuple() => ["(", ",)"],
            _ if value.is_tuple() => ["(", ")"],
            _ => ["[", "]"],
        };
        let mut separator = String::from(", ");
        if self.wraps {
            let column = self.text.rsplit('\n').next().unwrap_or_default().chars().count();
            let mut line = Self { text: String::new(), wraps: false, ..*self };
            line.print(value, 0, depth + 1);
            if column + line.text.chars().count() + following <= LINE_WIDTH {
                return self.text.push_str(&line.text);
            }
            separator = format!(",\n {}", " ".repeat(column));
        }
        self.text += open;
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text += &separator;
            }
            let following = if index + 1 == items.len() { following + close.len() } else { 1 };
            self.print(item, following, depth);
            if is_map {
                self.text += ": ";
                self.print(&value.get_item(item).unwrap_or_default(), following, depth);
            }
        }
        self.text += close;
    }

    fn quote(&mut self, text: &str) {
        let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
        self.text.push(quote);
        for character in text.chars() {
            match (character, u32::from(character)) {
                ('\n' | '\r' | '\t' | '\\', _) => self.text.extend(character.escape_default()),
                _ if character == quote => self.text.extend(['\\', quote]),
                _ if is_printable(character) => self.text.push(character),
                (_, code @ ..0x100) => self.text += &format!("\\x{code:02x}"),
                (_, code @ ..0x10000) => self.text += &format!("\\u{code:04x}"),
                (_, code) => self.text += &format!("\\U{code:08x}"),
            }
        }
        self.text.push(quote);
    }
}

fn is_printable(character: char) -> bool {
    static UNPRINTABLE: LazyLock<ClassUnicode> = LazyLock::new(|| {
        match regex_syntax::parse(r"[\p{C}\p{Z}--[ ]]").map(|pattern| pattern.into_kind()) {
            Ok(HirKind::Class(Class::Unicode(class))) => class,
            _ => unreachable!("the pattern is a class of characters"),
        }
    });
    let ranges = UNPRINTABLE.ranges();
    let next = ranges.get(ranges.partition_point(|range| range.end() < character));
    next.is_none_or(|range| character < range.start())
}
