//! What a message says: a text, or a list of parts.

use super::part::Part;

/// What stands between two paragraphs.
pub(crate) const BREAK: &str = "\n\n";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    Text(String),
    Parts(Vec<Part>),
}

/// A position between two characters or parts of a message. A plain text counts as one part.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Position {
    pub part: usize,
    pub byte: usize,
}

impl Position {
    pub const START: Self = Self { part: 0, byte: 0 };

    /// The position at the end of `part`, which is at `index` in its message.
    pub fn after(index: usize, part: &Part) -> Self {
        match part.as_text() {
            Some(text) => Self { part: index, byte: text.len() },
            None => Self { part: index + 1, byte: 0 },
        }
    }
}

impl Content {
    /// The parts. A plain text first becomes a list of one part.
    pub fn parts_mut(&mut self) -> &mut Vec<Part> {
        match self {
            Self::Parts(parts) => parts,
            Self::Text(text) => {
                *self = Self::Parts(vec![Part::text(std::mem::take(text))]);
                self.parts_mut()
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::Parts(parts) => parts.iter().rev().all(|part| part.as_text() == Some("")),
        }
    }

    /// Appends to the last text part, and makes no new one, because some templates trim each part.
    pub fn push_str(&mut self, more: &str) {
        match self {
            Self::Text(text) => *text += more,
            Self::Parts(parts) => match parts.last_mut() {
                Some(Part::Text { text, .. }) => *text += more,
                _ => parts.push(Part::text(more.into())),
            },
        }
    }

    /// Adds `other` as a new paragraph.
    pub fn append(&mut self, other: Self) {
        if other.is_empty() {
            return;
        }
        if self.is_empty() {
            *self = other;
            return;
        }
        self.push_str(BREAK);
        match other {
            Self::Text(text) => self.push_str(&text),
            Self::Parts(parts) => {
                let mut parts = parts.into_iter().peekable();
                let first = parts.next_if(|part| matches!(part, Part::Text { .. }));
                if let Some(Part::Text { text, .. }) = first {
                    self.push_str(&text);
                }
                self.parts_mut().extend(parts);
            }
        }
    }

    /// Turns a list that has nothing but texts into one text.
    pub fn join_texts(&mut self) {
        if let Self::Parts(parts) = self
            && let Some(text) = parts.iter().map(Part::as_text).collect()
        {
            *self = Self::Text(text);
        }
    }

    pub fn surround(&mut self, before: &str, after: &str) {
        let part = |text: &str| (!text.is_empty()).then(|| Part::text(text.into()));
        match self {
            Self::Text(text) => *text = format!("{before}{text}{after}"),
            Self::Parts(parts) => {
                parts.splice(..0, part(before));
                parts.extend(part(after));
            }
        }
    }

    pub fn end(&self) -> Position {
        match self {
            Self::Text(text) => Position { part: 0, byte: text.len() },
            Self::Parts(parts) => {
                parts.last().map_or(Position::START, |last| Position::after(parts.len() - 1, last))
            }
        }
    }

    /// Replaces each part for which `text_for` returns a text with that text, as a paragraph.
    pub fn replace_parts(&mut self, mut text_for: impl FnMut(&Part) -> Option<String>) {
        let Self::Parts(parts) = self else {
            return;
        };
        let has_text = |part: &Part| part.as_text().is_some_and(|text| !text.is_empty());
        for index in 0..parts.len() {
            if let Some(text) = text_for(&parts[index]) {
                let [before, after] = [index.checked_sub(1), Some(index + 1)].map(|neighbour| {
                    let neighbour = neighbour.and_then(|index| parts.get(index));
                    if neighbour.is_some_and(has_text) { BREAK } else { "" }
                });
                parts[index] = Part::text(format!("{before}{text}{after}"));
            }
        }
    }

    /// Joins neighbouring texts as the paragraphs of one text. Returns the new position of each old
    /// part's start, and then of the end.
    pub fn join_paragraphs(&mut self) -> Vec<Position> {
        let mut joined = Self::Parts(Vec::new());
        let mut starts = Vec::new();
        for part in std::mem::take(self.parts_mut()) {
            let mut start = joined.end();
            match part.as_text() {
                Some("") => {}
                Some(text) => {
                    if start.byte > 0 {
                        joined.push_str(BREAK);
                        start.byte += BREAK.len();
                    }
                    joined.push_str(text);
                }
                None => joined.parts_mut().push(part),
            }
            starts.push(start);
        }
        starts.push(joined.end());
        joined.join_texts();
        *self = joined;
        starts
    }
}
