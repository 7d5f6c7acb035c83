//! The notations in which arguments are written.

/// One notation for values: JSON's, Python's or Gemma's.
#[derive(Debug, PartialEq)]
pub(crate) struct Syntax {
    /// The brackets around all the arguments of a call.
    pub argument_brackets: [&'static str; 2],
    /// What follows an argument's name.
    pub after_argument: &'static str,
    /// What follows a key in a nested object.
    pub after_key: &'static str,
    pub separator: &'static str,
    /// The ways to quote a string. The family's is first, and its models slip into the others.
    pub quotes: &'static [Quote],
    /// Whether an argument's name goes without quotes.
    pub has_bare_arguments: bool,
    /// Whether a key in a nested object goes without quotes.
    pub has_bare_keys: bool,
    pub sorts_keys: bool,
    /// Whether the family writes `True`, `False` and `None`, tuples and `\x` escapes.
    pub has_python_words: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Quote {
    pub mark: &'static str,
    pub has_escapes: bool,
    /// Models leave this mark unescaped within a string, so only the text after a mark shows
    /// whether it ends the string.
    pub is_ambiguous: bool,
}

const DOUBLE: Quote = Quote { mark: "\"", has_escapes: true, is_ambiguous: false };
const SINGLE: Quote = Quote { mark: "'", has_escapes: true, is_ambiguous: true };

pub(crate) const JSON: Syntax = Syntax {
    argument_brackets: ["{", "}"],
    after_argument: ": ",
    after_key: ": ",
    separator: ", ",
    quotes: &[DOUBLE, Quote { is_ambiguous: false, ..SINGLE }],
    has_bare_arguments: false,
    has_bare_keys: false,
    sorts_keys: false,
    has_python_words: false,
};

pub(super) const COMPACT_JSON: Syntax =
    Syntax { after_argument: ":", after_key: ":", separator: ",", sorts_keys: true, ..JSON };

pub(crate) const PYTHON: Syntax = Syntax {
    argument_brackets: ["(", ")"],
    after_argument: "=",
    quotes: &[SINGLE, DOUBLE],
    has_bare_arguments: true,
    has_python_words: true,
    ..JSON
};

pub(crate) const GEMMA: Syntax = Syntax {
    after_argument: ":",
    after_key: ":",
    separator: ",",
    quotes: &[Quote { mark: "<|\"|>", has_escapes: false, is_ambiguous: false }, DOUBLE, SINGLE],
    has_bare_arguments: true,
    has_bare_keys: true,
    sorts_keys: true,
    ..JSON
};

pub(super) const GEMMA_IN_PARENTHESES: Syntax =
    Syntax { argument_brackets: ["(", ")"], after_argument: "=", ..GEMMA };

impl Syntax {
    /// Whether a tool's name or a bare key can have `character`.
    pub fn is_in_name(character: char) -> bool {
        character.is_alphanumeric() || "_-./$@".contains(character)
    }
}
