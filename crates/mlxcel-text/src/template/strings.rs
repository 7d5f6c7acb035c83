//! What Python and Jinja can do with a string, and minijinja cannot.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

/// More padding than this is a mistake, and would cost memory.
const MAX_WIDTH: i64 = 1 << 16;

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Whether Python counts `character` as white space, which includes ASCII's four separators.
pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Splits `text` as Python's `splitlines` does.
pub(super) fn lines(mut text: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    const BREAKS: [char; 10] =
        ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    std::iter::from_fn(move || {
        let (line, rest) = text.split_at(text.find(BREAKS).unwrap_or(text.len()));
        let length = if rest.starts_with("\r\n") {
            2
        } else {
            rest.chars().next().map_or(0, char::len_utf8)
        };
        let whole;
        (whole, text) = text.split_at(line.len() + length);
        (!whole.is_empty()).then_some(if keeps_ends { whole } else { line })
    })
}

/// Calls a method on `value`. The methods of Python's `str` that minijinja-contrib lacks or gets
/// wrong are here, and all others go to minijinja-contrib.
pub(super) fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let text = value.as_str().filter(|_| value.kind() == ValueKind::String);
    let argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    let is_plain = arguments.first().is_none_or(Value::is_none);
    Ok(match (text, name) {
        (Some(text), "strip") if is_plain => text.trim_matches(is_space).into(),
        (Some(text), "lstrip") if is_plain => text.trim_start_matches(is_space).into(),
        (Some(text), "rstrip") if is_plain => text.trim_end_matches(is_space).into(),
        (Some(text), "split") if is_plain => {
            let (_, most): (Option<Value>, Option<i64>) = from_args(arguments)?;
            split_words(text, most.and_then(|most| most.try_into().ok()).unwrap_or(usize::MAX))
        }
        (Some(text), "splitlines") => {
            lines(text, arguments.first().is_some_and(Value::is_true)).collect()
        }
        (Some(text), "isspace") => (!text.is_empty() && text.chars().all(is_space)).into(),
        (Some(text), "title") => {
            let is_cased = |letter: char| letter.is_lowercase() || letter.is_uppercase();
            let words = text.split_inclusive(|letter| !is_cased(letter));
            words.map(capitalize).collect::<String>().into()
        }
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "partition" | "rpartition") => {
            let separator = argument()?;
            let (halves, unsplit) = if name == "partition" {
                (text.split_once(separator), [text, "", ""])
            } else {
                (text.rsplit_once(separator), ["", "", text])
            };
            Value::from_iter(halves.map_or(unsplit, |(before, after)| [before, separator, after]))
        }
        (Some(text), "rsplit") => {
            let (separator, most): (&str, Option<usize>) = from_args(arguments)?;
            let parts: Vec<&str> = text
                .rsplitn(most.map_or(usize::MAX, |most| most.saturating_add(1)), separator)
                .collect();
            parts.into_iter().rev().collect()
        }
        (Some(text), "center" | "ljust" | "rjust") => {
            let (width, filler): (i64, Option<char>) = from_args(arguments)?;
            pad(text, width, filler.unwrap_or(' '), name)?.into()
        }
        (Some(text), "zfill") => {
            let (width,): (i64,) = from_args(arguments)?;
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            (sign.to_owned() + &pad(digits, width.saturating_sub(sign.len() as i64), '0', "rjust")?)
                .into()
        }
        (Some(text), "swapcase") => {
            let swap = |letter: char| match letter.is_uppercase() {
                true => letter.to_lowercase().to_string(),
                false => letter.to_uppercase().to_string(),
            };
            text.chars().map(swap).collect::<String>().into()
        }
        (Some(text), "index") => {
            let found = text.find(argument()?).ok_or_else(|| invalid("substring not found"))?;
            text[..found].chars().count().into()
        }
        // Python counts characters where minijinja-contrib counts bytes.
        (Some(text), "find" | "rfind") if arguments.len() == 1 => {
            let found =
                if name == "find" { text.find(argument()?) } else { text.rfind(argument()?) };
            found.map_or(-1, |at| text[..at].chars().count() as i64).into()
        }
        _ => {
            return minijinja_contrib::pycompat::unknown_method_callback(
                state, value, name, arguments,
            );
        }
    })
}

/// Python's `split` on white space. After `most` words, the rest of the text is one item.
fn split_words(text: &str, most: usize) -> Value {
    let mut words = Vec::new();
    let mut rest = text.trim_start_matches(is_space);
    while !rest.is_empty() {
        let end = rest.find(is_space).filter(|_| words.len() < most).unwrap_or(rest.len());
        words.push(&rest[..end]);
        rest = rest[end..].trim_start_matches(is_space);
    }
    words.into_iter().collect()
}

pub(super) fn capitalize(word: &str) -> String {
    let mut letters = word.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    first.chain(letters.as_str().to_lowercase().chars()).collect()
}

/// Pads `text` to `width`. `method` is `ljust`, `rjust` or `center`, as in Python.
pub(super) fn pad(text: &str, width: i64, filler: char, method: &str) -> Result<String, Error> {
    if width > MAX_WIDTH {
        return Err(invalid(format!("a width of {width} is more than {MAX_WIDTH}")));
    }
    let width = width.max(0) as usize;
    let missing = width.saturating_sub(text.chars().count());
    let before = match method {
        "ljust" => 0,
        "rjust" => missing,
        // As in Python, a leftover filler character goes in front if the width is odd.
        _ => missing / 2 + missing % 2 * (width % 2),
    };
    let fill = |count: usize| filler.to_string().repeat(count);
    Ok(fill(before) + text + &fill(missing - before))
}
