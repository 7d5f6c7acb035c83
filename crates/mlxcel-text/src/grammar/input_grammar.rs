//! The grammar of a custom tool's input, as a regular expression.
//!
//! The input stands in a string, whose escapes differ by family. A regular expression can be
//! enforced within any such string, and a nested grammar cannot. So Lark's rules are expanded, the
//! recursive ones to a limited depth.

use std::collections::HashMap;
use std::sync::LazyLock;

use fancy_regex::Regex;
use mlxcel_base::{Error, Result};

const MAX_BYTES: usize = 64 << 10;
/// How deep a rule may be nested within itself, if the pattern stays small enough.
const MAX_RECURSION: usize = 6;
const MAX_DEPTH: usize = 100;
const MAX_STEPS: usize = 200_000;

/// What `%import common.…` offers.
const COMMON: &str = r#"
DIGIT: /[0-9]/
HEXDIGIT: /[0-9a-fA-F]/
INT: DIGIT+
SIGNED_INT: /[+-]/? INT
DECIMAL: INT "." INT? | "." INT
FLOAT: INT /[eE]/ SIGNED_INT | DECIMAL (/[eE]/ SIGNED_INT)?
SIGNED_FLOAT: /[+-]/? FLOAT
NUMBER: FLOAT | INT
SIGNED_NUMBER: /[+-]/? NUMBER
ESCAPED_STRING: /"([^"\\\n]|\\.)*"/
LCASE_LETTER: /[a-z]/
UCASE_LETTER: /[A-Z]/
LETTER: /[a-zA-Z]/
WORD: LETTER+
CNAME: /[a-zA-Z_][a-zA-Z0-9_]*/
WS_INLINE: /[ \t]+/
WS: /[ \t\f\r\n]+/
CR: /\r/
LF: /\n/
NEWLINE: (CR? LF)+
"#;

/// Matches one token of Lark: a comment, a string, a pattern, a name, a count or a sign.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?://|#).*|"(?:[^"\\\n]|\\.)*"i?|/(?:[^/\\]|\\.)+/[ims]*|%?[A-Za-z_][\w.]*|\d+|->|\.\.|\n|\S"#;
    Regex::new(pattern).expect("it is a valid pattern")
});

/// A grammar for the free text of a custom tool's argument `input`.
#[derive(Clone, Debug)]
pub struct InputGrammar {
    /// `lark` or `regex`.
    pub syntax: String,
    /// The grammar, in that syntax.
    pub definition: String,
}

type Rules<'a> = HashMap<&'a str, Vec<&'a str>>;
/// A regular expression, or `None` if no text can match.
type Pattern = Option<String>;
type Outcome<T> = Result<T, String>;

/// Expands Lark's rules into one regular expression.
struct Writer<'a> {
    rules: &'a Rules<'a>,
    /// The pattern of `%ignore`, which may stand before each terminal.
    ignored: String,
    recursion: usize,
    /// The stack of rules that are being expanded, with an empty name for each open bracket.
    open: Vec<&'a str>,
    steps: usize,
}

impl InputGrammar {
    /// A JSON schema's `pattern` for the input of `tool`.
    pub(crate) fn pattern(&self, tool: &str) -> Result<String> {
        let pattern = match self.syntax.as_str() {
            _ if self.definition.len() > MAX_BYTES => Err("it is longer than 64 KiB".into()),
            "regex" => Ok(self.definition.clone()),
            "lark" => pattern_of(&self.definition),
            _ => Err("its syntax must be lark or regex".into()),
        };
        pattern.map(|pattern| format!("^(?:{pattern})$")).map_err(|reason| {
            Error::input(format!("the grammar of the tool `{tool}` cannot be enforced: {reason}"))
        })
    }
}

fn pattern_of(grammar: &str) -> Outcome<String> {
    let mut rules = read(COMMON)?;
    rules.extend(read(grammar)?);
    let write = |recursion| {
        let mut writer = Writer {
            rules: &rules,
            ignored: String::new(),
            recursion,
            open: vec!["IGNORED"],
            steps: 0,
        };
        if let Some(ignored) = rules.get("%ignore") {
            writer.ignored = format!("(?:{})*", writer.whole(ignored)?.unwrap_or_default());
        }
        writer.open.clear();
        Ok::<_, String>(writer.rule("start")?.map(|start| start + &writer.ignored))
    };
    let mut deepest = write(0)?;
    for recursion in 1..=MAX_RECURSION {
        match write(recursion) {
            Ok(deeper) => deepest = deeper,
            Err(_) => break,
        }
    }
    deepest.ok_or_else(|| "no text fits it".into())
}

/// Parses `grammar` into the tokens of each rule's body.
fn read(grammar: &str) -> Outcome<Rules<'_>> {
    let tokens = TOKEN.find_iter(grammar).flatten().map(|found| found.as_str());
    let tokens =
        Vec::from_iter(tokens.filter(|token| !token.starts_with("//") && !token.starts_with('#')));
    let mut rules = Rules::new();
    let mut current = "";
    for line in tokens.split(|token| *token == "\n") {
        let body = match line {
            [] => continue,
            ["%import", path, "->", alias] => {
                rules.insert(alias, vec![path.trim_start_matches("common.")]);
                continue;
            }
            ["%import", ..] => continue,
            ["%ignore", body @ ..] => {
                current = "%ignore";
                rules.entry(current).and_modify(|earlier| earlier.push("|"));
                body
            }
            ["?" | "!", name, ":", body @ ..] | [name, ":", body @ ..] => {
                // A priority may follow the name.
                current = name.split('.').next().unwrap_or(name);
                body
            }
            [first, ..] if current.is_empty() || first.starts_with('%') => {
                return Err(unread(first));
            }
            more => more,
        };
        rules.entry(current).or_default().extend(body);
    }
    Ok(rules)
}

impl<'a> Writer<'a> {
    fn rule(&mut self, name: &'a str) -> Outcome<Pattern> {
        let body = self.rules.get(name).ok_or_else(|| format!("`{name}` is not defined"))?;
        if self.open.iter().filter(|open| **open == name).count() > self.recursion {
            return Ok(None);
        }
        self.open.push(name);
        let pattern = self.whole(body)?;
        self.open.pop();
        Ok(pattern)
    }

    fn whole(&mut self, mut tokens: &[&'a str]) -> Outcome<Pattern> {
        let pattern = self.choices(&mut tokens)?;
        tokens.first().map_or(Ok(pattern), |token| Err(unread(token)))
    }

    /// Expands alternatives, up to a closing bracket or the end.
    fn choices(&mut self, tokens: &mut &[&'a str]) -> Outcome<Pattern> {
        let mut choices = vec![Some(String::new())];
        let mut bytes = 0;
        loop {
            match *tokens {
                [] | [")" | "]", ..] => break,
                ["->", _, rest @ ..] => *tokens = rest,
                ["|", rest @ ..] => {
                    choices.push(Some(String::new()));
                    *tokens = rest;
                }
                _ => {
                    let item = self.item(tokens)?;
                    let item = repeated(item, tokens);
                    bytes += item.as_ref().map_or(0, String::len);
                    let so_far = choices.pop().flatten();
                    choices.push(so_far.zip(item).map(|(so_far, item)| so_far + &item));
                }
            }
            self.steps += 1;
            if bytes > MAX_BYTES || self.steps > MAX_STEPS {
                return Err("it is longer than 64 KiB once its rules are written out".into());
            }
        }
        let choices = Vec::from_iter(choices.into_iter().flatten());
        Ok((!choices.is_empty()).then(|| format!("(?:{})", choices.join("|"))))
    }

    fn item(&mut self, tokens: &mut &[&'a str]) -> Outcome<Pattern> {
        if self.open.len() > MAX_DEPTH {
            return Err(format!("it nests more than {MAX_DEPTH} deep"));
        }
        let is_terminal = |name: &str| name.contains(char::is_uppercase);
        let is_in_terminal = self.open.iter().any(|name| is_terminal(name));
        let first = tokens.split_off_first().copied().unwrap_or_default();
        let terminal = match (first.chars().next(), *tokens) {
            (Some(bracket @ ('(' | '[')), _) => {
                self.open.push("");
                let inner = self.choices(tokens)?;
                self.open.pop();
                tokens.split_off_first().ok_or("a bracket is not closed")?;
                return Ok(if bracket == '[' { repeated(inner, &mut &["?"][..]) } else { inner });
            }
            (Some('"'), ["..", last, rest @ ..]) => {
                *tokens = rest;
                Some(format!("[{}-{}]", literal(first)?, literal(last)?))
            }
            (Some('"'), _) => match first.strip_suffix('i') {
                Some(string) => Some(format!("(?i:{})", literal(string)?)),
                None => Some(literal(first)?),
            },
            (Some('/'), _) => {
                let (pattern, flags) = first[1..].rsplit_once('/').ok_or_else(|| unread(first))?;
                Some(format!("(?{flags}:{pattern})"))
            }
            (Some(letter), _) if letter == '_' || letter.is_ascii_alphabetic() => {
                match self.rule(first)? {
                    pattern if is_terminal(first) => pattern,
                    pattern => return Ok(pattern),
                }
            }
            _ => return Err(unread(first)),
        };
        let ignored = if is_in_terminal { "" } else { &self.ignored };
        Ok(terminal.map(|terminal| format!("{ignored}{terminal}")))
    }
}

/// Applies a repetition such as `*` or `~2..3` to `item`, if `tokens` start with one.
fn repeated(item: Pattern, tokens: &mut &[&str]) -> Pattern {
    let (least, most, rest) = match *tokens {
        ["?", rest @ ..] => ("0", "1", rest),
        ["*", rest @ ..] => ("0", "", rest),
        ["+", rest @ ..] => ("1", "", rest),
        ["~", least, "..", most, rest @ ..] | ["{", least, ",", most, "}", rest @ ..] => {
            (*least, *most, rest)
        }
        ["{", least, ",", "}", rest @ ..] => (*least, "", rest),
        ["{", ",", most, "}", rest @ ..] => ("0", *most, rest),
        ["~", count, rest @ ..] | ["{", count, "}", rest @ ..] => (*count, *count, rest),
        _ => return item,
    };
    *tokens = rest;
    let repeated = item.map(|item| format!("(?:{item}){{{least},{most}}}"));
    repeated.or_else(|| (least == "0").then(String::new))
}

fn literal(token: &str) -> Outcome<String> {
    let string: String = serde_json::from_str(token).map_err(|_| unread(token))?;
    Ok(regex_syntax::escape(&string))
}

fn unread(token: &str) -> String {
    format!("`{token}` is not understood")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_lark(definition: &str) -> Result<String> {
        InputGrammar { syntax: "lark".into(), definition: definition.into() }.pattern("f")
    }

    #[test]
    fn a_pattern_allows_what_its_grammar_does() {
        let edits = "start: \"BEGIN\" LF edit+ \"END\"i LF? // Lines.\nedit: (\"+\" | \"-\") /(.*)/ LF -> line\n  | \"@\" [NUMBER] LF\n%import common.LF\n%import common.NUMBER";
        let sums = "?start: sum\nsum: atom | sum \"+\" atom\natom.2: NAME | \"(\" sum \")\"\nNAME: \"a\"..\"c\"~1..2\n%import common.WS -> GAP\n%ignore GAP";
        for (grammar, right, wrong) in [
            (
                edits,
                &["BEGIN\n+a \"b\"\n@1.5e3\n@\nend"][..],
                &["BEGIN\nEND", "BEGIN\n*a\nEND"][..],
            ),
            (sums, &["a", " ( ab + (c) ) + b "], &["a b", "abc", "(a", "d"]),
        ] {
            let regex = Regex::new(&of_lark(grammar).unwrap()).unwrap();
            for text in right {
                assert!(regex.is_match(text).unwrap(), "{text}");
            }
            for text in wrong {
                assert!(!regex.is_match(text).unwrap(), "{text}");
            }
        }
    }

    #[test]
    fn a_grammar_that_cannot_be_written_out_is_refused_by_name() {
        let doubling = String::from_iter((0..40).map(|n| format!("r{n}: r{0} r{0}\n", n + 1)));
        for (grammar, complaint) in [
            ("start: other", "`other` is not defined"),
            ("start: (\"a\"", "not closed"),
            ("start: start", "no text fits"),
            ("%declare A", "`%declare`"),
            (&format!("start: {}", "(".repeat(9999)), "nests"),
            (&format!("start: r0\n{doubling}r40: \"a\""), "64 KiB"),
        ] {
            let error = of_lark(grammar).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }

    #[test]
    fn no_grammar_makes_the_reader_panic() {
        let pieces = Vec::from_iter(
            "start: start a: a A: A \"x\" \"é\"i /y/ / \" ( ) [ ] | ? * ~ 2 .. { , } -> %ignore é"
                .split(' ')
                .chain(["\n"]),
        );
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random =
            || Vec::from_iter((0..rng.usize(..9)).map(|_| *rng.choice(&pieces).unwrap())).join(" ");
        let read = (0..2000).filter(|_| of_lark(&format!("start: {}", random())).is_ok());
        assert!(read.count() > 100);
    }
}
