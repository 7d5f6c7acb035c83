//! What a format of tool calls is made of.

use super::syntax::{JSON, Syntax};

/// `open`, then one call or a list of them, then `close`. A call is `head`, `arguments` and `tail`.
#[derive(Debug)]
pub(crate) struct CallFormat {
    /// Formats with the same family are ways in which one model writes.
    pub family: &'static str,
    pub place: Place,
    pub open: &'static [&'static str],
    pub head: &'static [Head],
    pub arguments: Arguments,
    pub tail: &'static [&'static str],
    pub repeat: Repeat,
    pub close: &'static [&'static str],
    /// Prose or a plain answer can look like this, so the name must be that of a tool.
    pub needs_known_name: bool,
    /// A slip that the family's models make, and that no template writes. It too needs a tool's name.
    pub is_stray: bool,
    /// The token with which the model waits for the results. Not every config calls it an end token.
    pub ends_turn: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Anywhere,
    /// Only where the answer could begin.
    First,
}

#[derive(Debug)]
pub(crate) enum Head {
    Marker(&'static str),
    Name,
    /// A few characters that nobody reads, such as an id, and the marker after them.
    Filler {
        usual: &'static str,
        until: &'static str,
    },
}

#[derive(Debug, PartialEq)]
pub(crate) enum Arguments {
    /// One object.
    Literal(&'static Syntax),
    /// The head opens a JSON object that also holds the arguments. It is read in any order.
    Member,
    /// Bare text between tags, which only the tool's schema gives a type.
    Tagged(Tags),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Tags {
    pub before_key: &'static str,
    pub before_value: &'static str,
    pub after_value: &'static str,
    /// What follows the last argument.
    pub end: &'static str,
}

impl Tags {
    /// What stands before a value: the tag or the bracket that closes its key, and the rest.
    pub fn key_end_and_value_start(&self) -> (&'static str, &'static str) {
        self.before_value.split_at(self.before_value.find('>').map_or(0, |place| place + 1))
    }
}

/// How a reply makes a second call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Repeat {
    Never,
    /// It opens and closes the format again.
    Whole,
    /// Within one list, after this separator.
    Listed(&'static str),
}

impl CallFormat {
    /// What a row of the table leaves unsaid.
    pub(super) const USUAL: Self = Self {
        family: "",
        place: Place::Anywhere,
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
            Arguments::Member => "",
            Arguments::Tagged(tags) => tags.before_key,
        };
        self.open.concat() + &self.head_of(name) + first
    }

    /// All the fixed text that the format can have.
    pub(super) fn spellings(&self) -> String {
        let of_arguments = match &self.arguments {
            Arguments::Literal(syntax) => syntax.quotes.iter().map(|quote| quote.mark).collect(),
            Arguments::Member => Vec::new(),
            Arguments::Tagged(tags) => {
                vec![tags.before_key, tags.before_value, tags.after_value, tags.end]
            }
        };
        [self.open, &of_arguments, self.tail, self.close].concat().join(" ") + &self.head_of(" ")
    }
}
