//! Writes a grammar in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest terminal and never goes back. So free text is one terminal with the
//! spelling of the marker that ends it.

use std::fmt::Write;

use serde_json::Value;

use crate::markup::MarkerTokens;

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

pub(super) struct Lark {
    source: String,
    names: usize,
    tokens: MarkerTokens,
}

/// Exactly these characters, in any tokens but a marker's.
pub(super) fn text(characters: &str) -> String {
    Value::from(characters).to_string()
}

pub(super) fn one_of(choices: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(choices).join(" | "))
}

impl Lark {
    pub fn new(tokens: MarkerTokens) -> Self {
        Self { source: String::new(), names: 0, tokens }
    }

    /// A rule that is yet to be defined.
    pub fn declare(&mut self) -> String {
        self.names += 1;
        format!("rule{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        _ = writeln!(self.source, "{name}: {body}");
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.declare();
        self.define(&name, body);
        name
    }

    pub fn terminal(&mut self, body: &str) -> String {
        let name = self.declare().to_uppercase();
        self.define(&name, body);
        name
    }

    pub fn finish(mut self, start: &str) -> String {
        self.define("start", start);
        self.source
    }

    /// `marker`, with tokens wherever the vocabulary has them.
    pub fn marker(&self, marker: &str) -> String {
        let (spelt, rest) = self.split(marker);
        format!("({}{rest})", text(spelt))
    }

    /// What matches the terminal `body` and does not hold `marker`, and then `marker`.
    pub fn until(&mut self, body: &str, marker: &str) -> String {
        let (spelt, rest) = self.split(marker);
        let body = self.without(body, marker);
        format!("({}{rest})", self.terminal(&format!("{body} {}", text(spelt))))
    }

    /// The terminal `body`, less what would be read as `marker`.
    pub fn without(&self, body: &str, marker: &str) -> String {
        match marker.trim() {
            marker if self.has_token(marker) => body.into(),
            marker => format!("({body} & ~({ANY_TEXT} {} {ANY_TEXT}))", text(marker)),
        }
    }

    pub fn has_token(&self, marker: &str) -> bool {
        self.tokens.has_any_in(marker)
    }

    /// The text before the first token of `marker`, and the grammar of what remains.
    fn split<'a>(&self, marker: &'a str) -> (&'a str, String) {
        let mut tokens: Vec<_> = self.tokens.within(marker).collect();
        tokens.sort_unstable();
        let mut rest = String::new();
        let mut end = marker.len();
        for (start, id, spelling) in tokens.into_iter().rev() {
            rest = format!(
                " <[{id}]> {}{rest}",
                text(marker.get(start + spelling.len()..end).unwrap_or(""))
            );
            end = start;
        }
        (&marker[..end], rest)
    }
}
