//! Writes a grammar in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest terminal and never goes back. So free text is one terminal with the
//! spelling of the marker that ends it.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::Value;

use crate::formats::MarkerTokens;

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

pub(super) struct Lark {
    source: String,
    names: usize,
    /// By their bodies, since most strings have the same.
    terminals: HashMap<String, String>,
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
        Self { source: String::new(), names: 0, terminals: HashMap::new(), tokens }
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
        if let Some(name) = self.terminals.get(body) {
            return name.clone();
        }
        let name = self.declare().to_uppercase();
        self.define(&name, body);
        self.terminals.insert(body.into(), name.clone());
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
        self.followed_by(&self.without(body, &[marker]), marker)
    }

    /// The terminal `body`, which cannot hold `marker`, and then `marker`.
    pub fn followed_by(&mut self, body: &str, marker: &str) -> String {
        let (spelt, rest) = self.split(marker);
        format!("({}{rest})", self.terminal(&format!("{body} {}", text(spelt))))
    }

    /// The shortest text that matches the terminal `body`.
    pub fn lazy(&mut self, body: &str) -> String {
        let name = self.declare();
        self.define(&format!("{name}[lazy]"), body);
        name
    }

    /// The terminal `body`, less what would be read as one of `markers`. They are left out together,
    /// since each negation multiplies the lexer's work.
    pub fn without(&self, body: &str, markers: &[&str]) -> String {
        let spelt = markers.iter().filter(|marker| !self.has_token(marker));
        match Vec::from_iter(spelt.map(|marker| text(marker.trim()))) {
            spelt if spelt.is_empty() => body.into(),
            spelt => format!("({body} & ~({ANY_TEXT} {} {ANY_TEXT}))", one_of(spelt)),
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
