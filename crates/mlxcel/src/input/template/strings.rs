//! What Python and Jinja can do with a string, and minijinja cannot.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

/// More padding than this is a mistake, and would cost memory.
const MAX_WIDTH: i64 = 1 << 16;

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// The methods of Python's `str` that minijinja-contrib lacks, then those that it has.
pub(super) fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let text = value.as_str().filter(|_| value.kind() == ValueKind::String);
    let argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    Ok(match (text, name) {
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

/// Jinja spells quotes by number, and leaves slashes alone.
pub(super) fn escape(value: Value) -> Value {
    const ENTITIES: [(char, &str); 5] =
        [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    if value.is_safe() {
        return value;
    }
    let replace = |text: String, (character, entity)| text.replace(character, entity);
    Value::from_safe_string(ENTITIES.into_iter().fold(value.to_string(), replace))
}

pub(super) fn center(text: &str, width: Option<i64>) -> Result<String, Error> {
    pad(text, width.unwrap_or(80), ' ', "center")
}

/// `method` is Python's name for where the text goes.
fn pad(text: &str, width: i64, filler: char, method: &str) -> Result<String, Error> {
    if width > MAX_WIDTH {
        return Err(invalid(format!("a width of {width} is more than {MAX_WIDTH}")));
    }
    let width = width.max(0) as usize;
    let missing = width.saturating_sub(text.chars().count());
    let before = match method {
        "ljust" => 0,
        "rjust" => missing,
        // An odd filler goes in front if the width is odd too.
        _ => missing / 2 + missing % 2 * (width % 2),
    };
    let fill = |count: usize| filler.to_string().repeat(count);
    Ok(fill(before) + text + &fill(missing - before))
}

pub(super) fn truncate(
    text: &str,
    length: Option<usize>,
    splits_words: Option<bool>,
    end: Option<&str>,
    options: Kwargs,
) -> Result<String, Error> {
    let length = length.or(options.get("length")?).unwrap_or(255);
    let splits_words = splits_words.or(options.get("killwords")?).unwrap_or(false);
    let end = end.or(options.get("end")?).unwrap_or("...");
    let leeway = options.get::<Option<usize>>("leeway")?.unwrap_or(5);
    options.assert_all_used()?;
    if text.chars().count() <= length.saturating_add(leeway) {
        return Ok(text.into());
    }
    let kept: String = text.chars().take(length.saturating_sub(end.chars().count())).collect();
    let whole_words = kept.rsplit_once(' ').filter(|_| !splits_words).map(|(words, _)| words);
    Ok(format!("{}{end}", whole_words.unwrap_or(&kept)))
}
