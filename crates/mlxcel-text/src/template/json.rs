//! The `tojson` filter, which must write what Python's `json.dumps` writes.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::printing::spell_float;
use super::strings::invalid;

/// Deeper indentation than this is a mistake, and would cost memory.
const MAX_INDENT: usize = 64;

pub(super) fn tojson(
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    if value.is_undefined() {
        return Err(invalid("tojson was given an undefined value"));
    }
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(MAX_INDENT)),
        None => indent.to_string(),
    });
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("tojson needs two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let mut value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(write(&value, PythonFormatter { indent, separators, ascii, depth: 0, is_empty: true }))
}

/// What `tojson` writes without options.
pub(crate) fn dumps(value: &serde_json::Value) -> String {
    let separators = [", ".into(), ": ".into()];
    write(
        value,
        PythonFormatter { indent: None, separators, ascii: false, depth: 0, is_empty: true },
    )
}

fn write(value: &serde_json::Value, format: PythonFormatter) -> String {
    let mut serializer = Serializer::with_formatter(Vec::new(), format);
    value.serialize(&mut serializer).expect("JSON can be written to memory");
    String::from_utf8_lossy(&serializer.into_inner()).into()
}

/// Formats JSON as Python's `json.dumps` does.
struct PythonFormatter {
    indent: Option<String>,
    /// The separator between items, and the one after a key.
    separators: [String; 2],
    ascii: bool,
    depth: usize,
    /// Whether the innermost open container has no item yet.
    is_empty: bool,
}

impl PythonFormatter {
    fn new_line(&self, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
        self.indent.as_ref().map_or(Ok(()), |indent| write!(out, "\n{}", indent.repeat(self.depth)))
    }

    fn open(&mut self, out: &mut (impl Write + ?Sized), bracket: char) -> io::Result<()> {
        self.depth += 1;
        self.is_empty = true;
        write!(out, "{bracket}")
    }

    fn close(&mut self, out: &mut (impl Write + ?Sized), bracket: char) -> io::Result<()> {
        self.depth -= 1;
        if !std::mem::replace(&mut self.is_empty, false) {
            self.new_line(out)?;
        }
        write!(out, "{bracket}")
    }

    fn item(&mut self, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
        if !std::mem::replace(&mut self.is_empty, false) {
            out.write_all(self.separators[0].as_bytes())?;
        }
        self.new_line(out)
    }
}

impl Formatter for PythonFormatter {
    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, '[')
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, ']')
    }

    fn begin_array_value<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        _first: bool,
    ) -> io::Result<()> {
        self.item(out)
    }

    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, '{')
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, '}')
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, _first: bool) -> io::Result<()> {
        self.item(out)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.separators[1].as_bytes())
    }

    fn write_f64<W: Write + ?Sized>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        out.write_all(spell_float(value).as_bytes())
    }

    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        fragment: &str,
    ) -> io::Result<()> {
        if !self.ascii {
            return out.write_all(fragment.as_bytes());
        }
        fragment.encode_utf16().try_for_each(|unit| {
            if unit < 0x7F { out.write_all(&[unit as u8]) } else { write!(out, "\\u{unit:04x}") }
        })
    }
}
