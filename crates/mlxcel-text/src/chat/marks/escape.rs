//! Keeps text that spells a control token from becoming that token.
//!
//! A template yields one string, in which a user's `<|im_end|>` looks like the template's. So each
//! such spelling is broken by an [`EscapeMark`] before the template runs. The tokenizer looks for
//! control tokens with the marks in place, and drops the marks before it tokenizes the rest.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use aho_corasick::AhoCorasick;
use mlxcel_base::{Error, Result};
use serde_json::Value;

use crate::chat::Chat;
use crate::chat::message::{Content, Part, Position, Role};

/// A character that a prompt does not otherwise have.
#[derive(Clone, Copy)]
pub(crate) struct EscapeMark(pub char);

impl EscapeMark {
    /// Picks a mark that `text` lacks, even as a JSON escape. Marks are rare ideographs, which
    /// templates and normalisers leave alone as ordinary letters.
    pub fn absent_from(text: &str) -> Result<Self> {
        let candidates = '\u{20000}'..='\u{2A6DF}';
        let mut used: HashSet<char> = text.chars().filter(|c| candidates.contains(c)).collect();
        for (start, _) in text.match_indices(r"\ud8") {
            let pair = text.get(start..start + 12).unwrap_or_default();
            used.extend(serde_json::from_str::<char>(&format!("\"{pair}\"")).ok());
        }
        let mark = candidates.clone().find(|candidate| !used.contains(candidate));
        mark.map(Self).ok_or_else(|| {
            Error::input("the conversation holds every character from U+20000 to U+2A6DF")
        })
    }

    /// Undoes what `tojson(ensure_ascii=true)` does to the marks.
    pub fn restore(self, text: &str) -> String {
        let units = self.0.encode_utf16(&mut [0; 2]).to_vec();
        let escaped: String = units.iter().map(|unit| format!("\\u{unit:04x}")).collect();
        text.replace(&escaped, &self.0.to_string())
    }
}

/// Who wrote a text, which decides the control tokens that it may contain. Each level includes
/// those before it.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Privilege {
    /// Users and tools may write no control token.
    Outsider,
    /// The assistant may write any control token that the model could have generated within a turn.
    Assistant,
    /// The opening system prompt may also write end tokens.
    System,
    /// Only the template may write the markers of media.
    Template,
}

/// A model's control tokens, and who may write each.
pub(crate) struct ControlTokens {
    /// The tokens in alphabetical order, each with the least privilege that may write it.
    tokens: Vec<(String, Privilege)>,
    finder: AhoCorasick,
    longest: usize,
}

impl ControlTokens {
    /// If `tokens` lists a token twice, the later entry counts.
    pub fn new(tokens: impl IntoIterator<Item = (String, Privilege)>) -> Result<Self> {
        let tokens = BTreeMap::from_iter(tokens.into_iter().filter(|(text, _)| !text.is_empty()));
        let finder = AhoCorasick::new(tokens.keys()).map_err(Error::model)?;
        let longest = tokens.keys().map(String::len).max().unwrap_or(0);
        Ok(Self { tokens: tokens.into_iter().collect(), finder, longest })
    }

    /// A copy of `chat` with a mark in each token that its author may not write, or `None` if there
    /// is no such token. The assistant's messages have the privilege `of_answers`.
    pub fn escape(&self, chat: &Chat, mark: EscapeMark, of_answers: Privilege) -> Option<Chat> {
        let mut escaped = chat.clone();
        let mut escaper = Escaper { tokens: self, mark, privilege: Privilege::Outsider, count: 0 };
        escaped.tools.iter_mut().flatten().for_each(|tool| escaper.value(tool));
        escaped.variables.get_mut("documents").into_iter().for_each(|all| escaper.value(all));
        let mut is_opening = true;
        for message in &mut escaped.messages {
            is_opening &= message.is_system();
            escaper.privilege = match message.role {
                // Only the opening system messages are trusted. In later ones, agents quote files
                // and the output of commands.
                Role::System | Role::Developer if is_opening => Privilege::System,
                Role::Assistant => of_answers,
                _ => Privilege::Outsider,
            };
            if let Role::Other(name) = &mut message.role {
                escaper.text(name);
            }
            message.fields.values_mut().for_each(|field| escaper.value(field));
            escaper.content(&mut message.content, &mut message.cache_points);
        }
        (escaper.count > 0).then_some(escaped)
    }

    /// A copy of a user's `text` with a mark in each control token.
    pub fn escape_text(&self, text: &str, mark: EscapeMark) -> String {
        let mut escaped = text.to_owned();
        Escaper { tokens: self, mark, privilege: Privilege::Outsider, count: 0 }.text(&mut escaped);
        escaped
    }

    /// The offsets in `text` of the tokens that `privilege` may not write. A token's beginning at
    /// the very end counts too, since the template may join the text to one that completes it.
    fn starts_in(&self, text: &str, privilege: Privilege) -> BTreeSet<usize> {
        let whole = (self.finder.find_overlapping_iter(text))
            .filter(|found| privilege < self.tokens[found.pattern().as_usize()].1);
        let text = text.trim_end();
        let begins_one = |&start: &usize| {
            let rest = &text[start..];
            let first = self.tokens.partition_point(|(token, _)| token.as_str() < rest);
            let mut begun =
                self.tokens[first..].iter().take_while(|(token, _)| token.starts_with(rest));
            begun.any(|(token, needed)| privilege < *needed && token != rest)
        };
        let ends = text.char_indices().rev().take(self.longest).map(|(start, _)| start);
        whole.map(|found| found.start()).chain(ends.filter(begins_one)).collect()
    }
}

struct Escaper<'a> {
    tokens: &'a ControlTokens,
    mark: EscapeMark,
    privilege: Privilege,
    /// How many marks have been inserted.
    count: usize,
}

impl Escaper<'_> {
    fn content(&mut self, content: &mut Content, places: &mut [Position]) {
        match content {
            Content::Text(text) => self.part(text, 0, places),
            Content::Parts(parts) => {
                for (index, part) in parts.iter_mut().enumerate() {
                    match part {
                        Part::Text { text, fields } => {
                            self.part(text, index, places);
                            fields.values_mut().for_each(|field| self.value(field));
                        }
                        // The name is escaped as it is in the tool's definition, so that the two
                        // stay equal.
                        Part::ToolReference { name, .. } => {
                            let of_message =
                                std::mem::replace(&mut self.privilege, Privilege::Outsider);
                            self.text(name);
                            self.privilege = of_message;
                        }
                        _ => {}
                    }
                }
            }
        }
    }

    /// Escapes the text of the part at `index`, and shifts the `places` within that part to match.
    /// `places` are in ascending order.
    fn part(&mut self, text: &mut String, index: usize, places: &mut [Position]) {
        let starts = Vec::from_iter(self.tokens.starts_in(text, self.privilege));
        let first = places.partition_point(|place| place.part < index);
        for place in places[first..].iter_mut().take_while(|place| place.part == index) {
            place.byte +=
                starts.partition_point(|&start| start < place.byte) * self.mark.0.len_utf8();
        }
        self.mark_after(text, &starts);
    }

    fn value(&mut self, value: &mut Value) {
        match value {
            Value::String(text) => self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.value(item)),
            Value::Object(fields) => {
                for (mut name, mut field) in std::mem::take(fields) {
                    self.text(&mut name);
                    self.value(&mut field);
                    fields.insert(name, field);
                }
            }
            _ => {}
        }
    }

    fn text(&mut self, text: &mut String) {
        self.part(text, 0, &mut []);
    }

    fn mark_after(&mut self, text: &mut String, starts: &[usize]) {
        if starts.is_empty() {
            return;
        }
        self.count += starts.len();
        for (place, character) in std::mem::take(text).char_indices() {
            text.push(character);
            if starts.binary_search(&place).is_ok() {
                text.push(self.mark.0);
            }
        }
    }
}
