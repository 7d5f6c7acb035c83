//! Text that cannot steer a terminal.

use std::borrow::Cow;

/// Spells out the characters that would steer a terminal, in a way that leaves JSON valid.
pub fn harmless(text: &str) -> Cow<'_, str> {
    let steers = |character: char| character.is_control() && !matches!(character, '\n' | '\t');
    if !text.contains(steers) {
        return text.into();
    }
    let spell = |character: char| match character {
        // It ends the lines of some texts, and would otherwise let one line overwrite another.
        '\r' => String::new(),
        _ if steers(character) => format!("\\u{:04x}", u32::from(character)),
        _ => character.into(),
    };
    text.chars().map(spell).collect()
}
