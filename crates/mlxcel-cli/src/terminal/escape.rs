//! Keeps a model's output from sending control sequences to the terminal.

use std::borrow::Cow;

/// Writes control characters as `\uXXXX`, which leaves JSON valid. Line breaks and tabs stay.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    let is_control = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    if !text.contains(is_control) {
        return text.into();
    }
    let spell = |character: char| match character {
        // A carriage return is dropped: it is common at line ends, but could also overwrite a line.
        '\r' => String::new(),
        _ if is_control(character) => format!("\\u{:04x}", u32::from(character)),
        _ => character.into(),
    };
    text.chars().map(spell).collect()
}
