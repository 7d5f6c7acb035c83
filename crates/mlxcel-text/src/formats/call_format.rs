//! What a format of tool calls is made of.

use super::syntax::{JSON, Syntax};

/// One way to write tool calls: the markers `open`, then one call or a list of calls, then the
/// markers `close`. Each call is its `head`, its `arguments` and its `tail`.
#[derive(Debug)]
pub(crate) struct CallFormat {
    /// The name of the family. A family's models may write any of its formats.
    pub family: &'static str,
    pub place: CallPlace,
    pub open: &'static [&'static str],
    pub head: &'static [Head],
    pub arguments: Arguments,
    pub tail: &'static [&'static str],
    pub repeat: Repeat,
    pub close: &'static [&'static str],
    /// Ordinary text can look like this format, so a call counts only if it names one of the tools.
    pub needs_known_name: bool,
    /// This format is a mistake that the family's models make, and that no template writes. Such a
    /// call counts only if it names one of the tools.
    pub is_stray: bool,
    /// The token with which the model waits for the results. Not every config lists it as an end
    /// token.
    pub ends_turn: Option<&'static str>,
}

/// Where in a reply a call may start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CallPlace {
    Anywhere,
    /// Only where the answer could begin.
    First,
}

/// A piece of what comes before a call's arguments.
#[derive(Debug)]
pub(crate) enum Head {
    Marker(&'static str),
    Name,
    /// A few characters that the parser skips, such as an id, up to the marker `until`. A grammar
    /// writes `usual` for them.
    Filler {
        usual: &'static str,
        until: &'static str,
    },
}

/// How a call's arguments are written.
#[derive(Debug, PartialEq)]
pub(crate) enum Arguments {
    /// One object in this notation.
    Literal(&'static Syntax),
    /// A member of a JSON object that the head opens, beside the tool's name. The parser takes the
    /// members in any order. The notation is JSON, with the family's spacing and order of keys.
    Member(&'static Syntax),
    /// Bare text between tags. Unless the tags say, only the tool's schema gives each value a type.
    Tagged(Tags),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Tags {
    pub before_key: &'static str,
    pub before_value: &'static str,
    /// What replaces `before_value` if the value is no string, in a format that tells them apart.
    pub before_json: Option<&'static str>,
    pub after_value: &'static str,
    /// What follows the last argument.
    pub end: &'static str,
}

impl Tags {
    /// Splits `before_value` into the tag or bracket that closes a key, and the rest.
    pub fn key_end_and_value_start(&self) -> (&'static str, &'static str) {
        self.before_value.split_at(self.before_value.find('>').map_or(0, |place| place + 1))
    }

    /// Each tag or bracket that may close a key.
    pub fn key_ends(&self) -> impl Iterator<Item = &'static str> {
        [self.key_end_and_value_start().0].into_iter().chain(self.before_json)
    }

    /// What stands between a key and its value.
    pub fn before(&self, is_string: bool) -> &'static str {
        self.before_json.filter(|_| !is_string).unwrap_or(self.before_value)
    }
}

/// How a reply makes a second call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Repeat {
    Never,
    /// The reply opens and closes the format again.
    Whole,
    /// The reply lists the call after this separator, before the format closes.
    Listed(&'static str),
}

impl CallFormat {
    /// The defaults for a row of the table.
    pub(super) const USUAL: Self = Self {
        family: "",
        place: CallPlace::Anywhere,
        open: &[],
        head: &[],
        arguments: Arguments::Literal(&JSON),
        tail: &[],
        repeat: Repeat::Whole,
        close: &[],
        needs_known_name: false,
        is_stray: false,
        ends_turn: None,
    };

    pub fn opener(&self) -> &'static str {
        self.open.first().copied().unwrap_or_default()
    }

    /// Whether a call begins with the tool's name, as any word of prose might.
    pub fn begins_with_name(&self) -> bool {
        self.open.is_empty() && matches!(self.head.first(), Some(Head::Name))
    }

    /// The head, without what lies in the JSON object of which the arguments are a member.
    pub fn outer_head(&self) -> &'static [Head] {
        let opens_object =
            |part: &Head| matches!(part, Head::Marker(text) if text.starts_with('{'));
        &self.head[..self.head.iter().position(opens_object).unwrap_or(self.head.len())]
    }

    /// The markers that may come right after a call's arguments.
    pub fn followers(&self) -> impl Iterator<Item = &'static str> {
        let next = match (self.repeat, self.head.first()) {
            (Repeat::Listed(""), Some(Head::Marker(marker))) => marker,
            _ => self.opener(),
        };
        let ends = [self.tail, self.close].map(|markers| markers.first().copied());
        ends.into_iter().flatten().chain(Some(next).filter(|next| !next.is_empty()))
    }

    /// The head of a call of `name`, as the family writes it.
    pub fn head_of(&self, name: &str) -> String {
        let spell = |part: &Head| match part {
            Head::Marker(marker) => (*marker).to_owned(),
            Head::Name => name.to_owned(),
            Head::Filler { usual, until } => format!("{usual}{until}"),
        };
        self.head.iter().map(spell).collect()
    }

    /// How a call of `name` begins, up to its first argument.
    pub(super) fn beginning_of(&self, name: &str) -> String {
        let first = match &self.arguments {
            Arguments::Literal(syntax) => syntax.argument_brackets[0],
            Arguments::Member(_) => "",
            Arguments::Tagged(tags) => tags.before_key,
        };
        self.open.concat() + &self.head_of(name) + first
    }

    /// All the fixed text that the format can have, in which to look for marker tokens.
    pub(super) fn spellings(&self) -> String {
        let of_arguments = match &self.arguments {
            Arguments::Literal(syntax) => syntax.quotes.iter().map(|quote| quote.mark).collect(),
            Arguments::Member(_) => Vec::new(),
            Arguments::Tagged(tags) => {
                vec![tags.before_key, tags.before_value, tags.after_value, tags.end]
            }
        };
        [self.open, &of_arguments, self.tail, self.close].concat().join(" ") + &self.head_of(" ")
    }
}
