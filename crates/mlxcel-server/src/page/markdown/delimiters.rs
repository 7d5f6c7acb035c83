//! Rewrites the ways in which models mark formulas into the one that the parser knows.

use std::ops::Range;

use pulldown_cmark::{Event, Options, Parser, Tag};

use super::dialect::EXTENSIONS;
use super::formula::MAX_FORMULA_BYTES;

pub(super) fn normalize(text: &str) -> String {
    let mut with_dollars = String::with_capacity(text.len());
    let mut done = 0;
    for verbatim in verbatim_ranges(text) {
        if verbatim.start >= done {
            push_with_dollars(&mut with_dollars, &text[done..verbatim.start]);
            with_dollars.push_str(&text[verbatim.clone()]);
            done = verbatim.end;
        }
    }
    push_with_dollars(&mut with_dollars, &text[done..]);
    escape_prices(&with_dollars)
}

fn verbatim_ranges(text: &str) -> impl Iterator<Item = Range<usize>> {
    let events = Parser::new_ext(text, EXTENSIONS - Options::ENABLE_MATH).into_offset_iter();
    events.filter_map(|(event, range)| match event {
        Event::Code(_) | Event::InlineHtml(_) => Some(range),
        Event::Start(Tag::CodeBlock(_) | Tag::HtmlBlock | Tag::Link { .. }) => Some(range),
        _ => None,
    })
}

fn push_with_dollars(output: &mut String, mut text: &str) {
    while let Some(at) = text.find(['\\', '$']) {
        output.push_str(&text[..at]);
        text = &text[at..];
        let taken = if let Some((formula, dollars)) = formula_at(text) {
            output.extend([dollars, &on_one_line(formula), dollars]);
            formula.len() + 4
        } else {
            let length = if text.starts_with(r"\\") || text.starts_with(r"\$") { 2 } else { 1 };
            output.push_str(&text[..length]);
            length
        };
        text = &text[taken..];
    }
    output.push_str(text);
}

/// The formula that opens `text`, and the dollars to put around it.
fn formula_at(text: &str) -> Option<(&str, &'static str)> {
    let (opening, inside) = text.split_at_checked(2)?;
    let (closing, dollars) = match opening {
        r"\(" => (r"\)", "$"),
        r"\[" => (r"\]", "$$"),
        "$$" => ("$$", "$$"),
        _ => return None,
    };
    let inside = &inside[..inside.floor_char_boundary(MAX_FORMULA_BYTES)];
    let formula = &inside[..inside.find(closing)?];
    // `\[1\]` is how Markdown writes a plain bracket.
    let is_bracket = opening == r"\[" && formula.chars().all(char::is_alphanumeric);
    let is_formula = !is_bracket && !formula.trim().is_empty() && !formula.contains("\n\n");
    is_formula.then_some((formula, dollars))
}

/// A line such as `=` or `- x` would otherwise start a block.
fn on_one_line(formula: &str) -> String {
    let is_quoted =
        formula.contains('\n') && formula.lines().skip(1).all(|line| line.starts_with('>'));
    let margin = |letter: char| letter.is_whitespace() || (is_quoted && letter == '>');
    let lines: Vec<_> = formula.lines().map(|line| line.trim_start_matches(margin)).collect();
    lines.join(" ").trim().into()
}

/// The parser takes the `$5-$` of `$5-$10` for a formula, and the `$HOME/$` of `$HOME/$USER`.
fn escape_prices(text: &str) -> String {
    let mut output = String::with_capacity(text.len());
    let mut done = 0;
    for (event, range) in Parser::new_ext(text, EXTENSIONS).into_offset_iter() {
        let opens_another = |next: char| next.is_ascii_digit() || next.is_ascii_uppercase();
        if matches!(event, Event::InlineMath(_))
            && range.start >= done
            && text[range.end..].starts_with(opens_another)
        {
            output.push_str(&text[done..range.start]);
            output.push_str(&text[range.clone()].replace('$', r"\$"));
            done = range.end;
        }
    }
    output + &text[done..]
}
