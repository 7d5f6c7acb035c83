//! Jinja's filters for texts, where minijinja's differ or are missing.

use minijinja::value::{Kwargs, from_args};
use minijinja::{Environment, Error, State, Value, filters};

use super::filters::{Arguments, bind, is_on};
use super::printing::{as_text, repr};
use super::strings::{capitalize, invalid, is_space, lines, pad};
use super::wrapping::wrap;

/// A larger result is a mistake, and would cost memory.
const MAX_BYTES: usize = 256 << 20;

pub(super) fn register(environment: &mut Environment) {
    environment.add_filter("string", as_text);
    environment.add_filter("safe", |value: &Value| Value::from_safe_string(text_of(value)));
    environment.add_filter("lower", |value: &Value| text_of(value).to_lowercase());
    environment.add_filter("upper", |value: &Value| text_of(value).to_uppercase());
    environment.add_filter("capitalize", |value: &Value| capitalize(&text_of(value)));
    environment.add_filter("title", |value: &Value| {
        let ends_word = |character: char| is_space(character) || "-({[<".contains(character);
        text_of(value).split_inclusive(ends_word).map(capitalize).collect::<String>()
    });
    environment.add_filter("wordcount", |value: &Value| {
        let ends_word = |character: char| !character.is_alphanumeric() && character != '_';
        text_of(value).split(ends_word).filter(|word| !word.is_empty()).count()
    });
    environment.add_filter("striptags", |value: &Value| {
        minijinja_contrib::filters::striptags(text_of(value).replace(is_space, " "))
    });
    for name in ["e", "escape"] {
        environment
            .add_filter(name, |value: Value| if value.is_safe() { value } else { escape(&value) });
    }
    environment.add_filter("forceescape", escape);
    environment.add_filter("center", center);
    environment.add_filter("format", format);
    environment.add_filter("indent", indent);
    environment.add_filter("replace", replace);
    environment.add_filter("trim", trim);
    environment.add_filter("truncate", truncate);
    environment.add_filter("wordwrap", wordwrap);
    environment.add_filter("xmlattr", xmlattr);
}

fn text_of(value: &Value) -> String {
    as_text(value).to_string()
}

fn number_or<T: TryFrom<Value, Error = Error>>(
    value: Option<Value>,
    default: T,
) -> Result<T, Error> {
    value.filter(|value| !value.is_none()).map_or(Ok(default), T::try_from)
}

/// HTML escaping as in Jinja, which writes quotes as numeric entities and leaves slashes alone.
fn escape(value: &Value) -> Value {
    const ENTITIES: [(char, &str); 5] =
        [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let replace = |text: String, (character, entity)| text.replace(character, entity);
    Value::from_safe_string(ENTITIES.into_iter().fold(text_of(value), replace))
}

fn center(value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [width] = bind(arguments, ["width"])?;
    pad(&text_of(value), number_or(width, 80)?, ' ', "center")
}

/// Python's `%` formatting. Only numbers are left to minijinja, which pads a text by its bytes and
/// has no `%r`.
fn format(state: &mut State, value: &Value, arguments: Arguments) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (placed, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let mut placed = placed.iter().cloned();
    let source = text_of(value);
    let mut rest = source.as_str();
    let mut formatted = String::new();
    while let Some((before, after)) = rest.split_once('%') {
        formatted += before;
        let keyed = after.strip_prefix('(').and_then(|after| after.split_once(')'));
        let after = keyed.map_or(after, |(_, after)| after);
        let end = after.find(|c: char| c.is_ascii_alphabetic() || c == '%');
        let specifier;
        (specifier, rest) = after.split_at(end.ok_or_else(|| invalid("incomplete format"))? + 1);
        if specifier == "%" {
            formatted.push('%');
            continue;
        }
        let argument = match keyed {
            Some((key, _)) => named.get(key)?,
            None => {
                placed.next().ok_or_else(|| invalid("not enough arguments for format string"))?
            }
        };
        formatted += &match specifier.split_at(specifier.len() - 1) {
            (size, "s") => fit(&text_of(&argument), size)?,
            (size, "r") => fit(&repr(&argument), size)?,
            _ => {
                let arguments = [format!("%{specifier}").into(), argument];
                Value::from_function(filters::format).call(state, &arguments)?.to_string()
            }
        };
    }
    Ok(formatted + rest)
}

/// Pads and cuts `text` for `%s`. `size` is a width, which is negative for padding on the right,
/// and perhaps a dot and the most characters.
fn fit(text: &str, size: &str) -> Result<String, Error> {
    let (width, most) = size.split_once('.').unwrap_or((size, ""));
    let text: String = text.chars().take(most.parse().unwrap_or(usize::MAX)).collect();
    let width: i64 = width.parse().unwrap_or(0);
    pad(&text, width.saturating_abs(), ' ', if width < 0 { "ljust" } else { "rjust" })
}

fn indent(value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [width, first, blank] = bind(arguments, ["width", "first", "blank"])?;
    let margin = match width.as_ref().and_then(Value::as_str) {
        Some(margin) => margin.into(),
        None => pad("", number_or(width, 4)?, ' ', "ljust")?,
    };
    // An added line break makes `lines` keep the empty line after a final line break.
    let text = text_of(value) + "\n";
    check_size(lines(&text, false).count(), &margin)?;
    let indented = lines(&text, false).enumerate().map(|(index, line)| {
        let is_indented =
            if index == 0 { is_on(&first) } else { is_on(&blank) || !line.is_empty() };
        if is_indented { margin.clone() + line } else { line.into() }
    });
    Ok(Vec::from_iter(indented).join("\n"))
}

fn replace(value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [Some(old), Some(new), count] = bind(arguments, ["old", "new", "count"])? else {
        return Err(minijinja::ErrorKind::MissingArgument.into());
    };
    let [text, old, new] = [value, &old, &new].map(text_of);
    let count = usize::try_from(number_or(count, -1_i64)?).unwrap_or(usize::MAX);
    check_size(text.matches(&old).take(count).count(), &new)?;
    Ok(text.replacen(&old, &new, count))
}

fn check_size(copies: usize, text: &str) -> Result<(), Error> {
    if copies.saturating_mul(text.len()) > MAX_BYTES {
        Err(invalid("a text is too long"))
    } else {
        Ok(())
    }
}

fn trim(value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [characters] = bind(arguments, ["chars"])?;
    let characters = characters.as_ref().and_then(Value::as_str);
    let is_trimmed =
        |character| characters.map_or(is_space(character), |all| all.contains(character));
    Ok(text_of(value).trim_matches(is_trimmed).into())
}

fn truncate(text: &str, arguments: Arguments) -> Result<String, Error> {
    let [length, splits_words, end, leeway] =
        bind(arguments, ["length", "killwords", "end", "leeway"])?;
    let length: usize = number_or(length, 255)?;
    let end = end.as_ref().map_or("...".into(), text_of);
    if text.chars().count() <= length.saturating_add(number_or(leeway, 5)?) {
        return Ok(text.into());
    }
    let kept: String = text.chars().take(length.saturating_sub(end.chars().count())).collect();
    let whole_words =
        kept.rsplit_once(' ').filter(|_| !is_on(&splits_words)).map(|(words, _)| words);
    Ok(format!("{}{end}", whole_words.unwrap_or(&kept)))
}

fn wordwrap(text: &str, arguments: Arguments) -> Result<String, Error> {
    let [width, splits_words, line_break, splits_at_hyphens] =
        bind(arguments, ["width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let width = number_or(width, 79)?;
    if width == 0 {
        return Err(invalid("wordwrap needs a width above zero"));
    }
    let [splits_words, splits_at_hyphens] =
        [splits_words, splits_at_hyphens].map(|flag| flag.is_none_or(|flag| flag.is_true()));
    let line_break = line_break.as_ref().and_then(Value::as_str).unwrap_or("\n");
    check_size(text.len(), line_break)?;
    let wrapped = lines(text, false)
        .map(|line| wrap(line, width, splits_words, splits_at_hyphens).join(line_break));
    Ok(Vec::from_iter(wrapped).join(line_break))
}

fn xmlattr(mapping: &Value, arguments: Arguments) -> Result<String, Error> {
    let [has_space] = bind(arguments, ["autospace"])?;
    let mut text = String::new();
    for name in mapping.try_iter()? {
        let value = mapping.get_item(&name)?;
        if !value.is_none() && !value.is_undefined() {
            text += &format!(" {}=\"{}\"", escape(&name), escape(&value));
        }
    }
    Ok(if has_space.is_none_or(|flag| flag.is_true()) { text } else { text.trim_start().into() })
}
