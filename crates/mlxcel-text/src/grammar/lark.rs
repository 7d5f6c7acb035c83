//! Writes a grammar in llguidance's dialect of Lark.
//!
//! llguidance's lexer takes the longest terminal and never backtracks. So free text and the
//! spelling of the marker that ends it must be one terminal.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::Value;

use crate::formats::MarkerTokens;

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

pub(super) struct Lark {
    source: String,
    names: usize,
    /// The name of each terminal by its body. Most strings have the same body, and share one
    /// terminal.
    terminals: HashMap<String, String>,
    tokens: MarkerTokens,
}

/// A literal for exactly these characters, in any tokens except a marker's.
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

    /// Returns the name of a new rule, to be defined later.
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

    /// An expression for `marker`, made of marker tokens wherever the vocabulary has them.
    pub fn marker(&self, marker: &str) -> String {
        let (spelt, rest) = self.split(marker);
        format!("({}{rest})", text(spelt))
    }

    /// An expression for a match of `body` that does not contain `marker`, followed by `marker`.
    pub fn until(&mut self, body: &str, marker: &str) -> String {
        self.followed_by(&self.without(body, &[marker]), marker)
    }

    /// An expression for `body` followed by `marker`, where `body` is known not to contain
    /// `marker`.
    pub fn followed_by(&mut self, body: &str, marker: &str) -> String {
        let (spelt, rest) = self.split(marker);
        format!("({}{rest})", self.terminal(&format!("{body} {}", text(spelt))))
    }

    /// A rule for the shortest text that matches the terminal `body`.
    pub fn lazy(&mut self, body: &str) -> String {
        let name = self.declare();
        self.define(&format!("{name}[lazy]"), body);
        name
    }

    /// The terminal `body`, without the texts that contain one of `markers`. The markers share one
    /// negation, since each negation multiplies the lexer's work.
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

    /// Splits `marker` into the text before its first marker token, and an expression for the rest.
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
